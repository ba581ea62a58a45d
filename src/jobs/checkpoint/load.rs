//! Choosing tensors from a checkpoint, and putting them on the device.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    ops::Range,
    path::Path,
    sync::Arc,
};

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut, DeviceRepr};

use super::{
    Dtype, cannot_load, find,
    header::{Entry, Metadata, Shape},
    malformed,
    shard::{FEW_FILES, Shard},
};
use crate::base::{
    error::{Error, Result},
    os::page_cache::PageCache,
};
use crate::cuda::flight::WorkResult;
use crate::jobs::staging::{self, Named};
use crate::pools::{
    device::{self, DeviceLease, DevicePool},
    host::Pool,
};

/// A tensor that owns its device memory, which is aligned to 256 bytes.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (device, stream) = (pinpool::DevicePool::new(&ctx)?, ctx.new_stream()?);
/// use pinpool::checkpoint::{Dtype, Tensor};
///
/// let data = device.lease_zeroed::<u8>(6 * 4, &stream)?;
/// let zeros = Tensor { dtype: Dtype::F32, shape: vec![2, 3], data };
/// let floats = zeros.data.slice(..)?.cast::<f32>()?;
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Debug)]
pub struct Tensor<D = DeviceLease<u8>> {
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its length along each axis, outermost first.
    pub shape: Vec<usize>,
    /// Its elements, with no gaps.
    pub data: D,
}

impl Tensor<CudaSlice<u8>> {
    /// The same memory as a slice of `T`, as candle takes it. Nothing is copied.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`], with the tensor [in it](Error::take_buffer), unless `T` is the size of
    /// one element.
    pub fn into_slice<T: Pod + DeviceRepr>(self) -> Result<CudaSlice<T>> {
        if size_of::<T>() != self.dtype.bitsize().div_ceil(8) {
            let (dtype, name) = (self.dtype, std::any::type_name::<T>());
            let problem = format!("the tensor is of {dtype}, which is not the size of `{name}`");
            return Err(Error::invalid(problem).with_buffer(self));
        }
        device::retype(self.data)
    }
}

/// The headers of a checkpoint, and the choice of what to load from it. See the [module](super).
///
/// ```no_run
/// let model = pinpool::checkpoint::Checkpoint::open("model.safetensors.index.json")?;
/// for (name, dtype, shape) in model.tensors() {
///     println!("{name}: {dtype} {shape:?}");
/// }
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct Checkpoint {
    shards: Vec<Shard>,
    tensors: BTreeMap<String, Tensor<Place>>,
    metadata: Option<HashMap<String, String>>,
}

struct Place {
    file: usize,
    bytes: Range<u64>,
}

impl Checkpoint {
    /// Reads the headers of a safetensors file, of the shards that an `index.json` names, or of a
    /// folder.
    ///
    /// A folder stands for what transformers or diffusers would load from it: `model.safetensors` or
    /// `diffusion_pytorch_model.safetensors`, or the shards of its index. A folder with neither stands
    /// for its one index, or if it has none, for all its `.safetensors` files. Where the choice could
    /// be stale or partial, it is an error. `docs/loading.md` has the rules, and the limits on size.
    ///
    /// # Errors
    ///
    /// [`Error::Checkpoint`], which names the file and what is wrong with it.
    pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
        Checkpoint::read(path.as_ref(), false)
    }

    /// As [`open`](Self::open), but tensors are read past the page cache: see
    /// [`open_direct`](crate::open_direct).
    pub fn open_direct(path: impl AsRef<Path>) -> Result<Checkpoint> {
        Checkpoint::read(path.as_ref(), true)
    }

    fn read(path: &Path, is_direct: bool) -> Result<Checkpoint> {
        let files = find::files(path)?;
        let (mut shards, mut tensors, mut metadata) =
            (Vec::new(), Vec::new(), None::<HashMap<_, _>>);
        let paths = &files.paths;
        for (position, path) in paths.iter().enumerate() {
            let (shard, header) = Shard::open(path, position, is_direct)?;
            for (name, Entry { dtype, shape: Shape(shape), data_offsets }) in header.tensors {
                if files.home_of(&name).is_none_or(|home| home == position) {
                    let bytes = header.start + data_offsets.0..header.start + data_offsets.1;
                    let data = Place { file: position, bytes };
                    tensors.push((name, Tensor { dtype, shape, data }));
                }
            }
            if let Some(Metadata(more)) = header.metadata {
                metadata.get_or_insert_default().extend(more);
            }
            shards.push(shard);
        }
        // If the earlier shards are still in place, all were there together when the last was opened.
        shards.iter().rev().skip(1).try_for_each(Shard::check_path)?;
        tensors.sort_unstable_by(|(first, _), (second, _)| first.cmp(second));
        if let Some([(name, first), (_, second)]) =
            tensors.array_windows().find(|[a, b]| a.0 == b.0)
        {
            let other = paths[first.data.file].display();
            let problem =
                format!("the tensor {name:?} is in {other} too; name one file, or an index");
            return Err(cannot_load(&paths[second.data.file], malformed(problem)));
        }
        let tensors = BTreeMap::from_iter(tensors);
        if let Some((name, home)) =
            files.homes.iter().find(|(name, _)| !tensors.contains_key(&**name))
        {
            let problem = format!("it lacks the tensor {name:?}, which the index says it has");
            return Err(cannot_load(&paths[*home], malformed(problem)));
        }
        Ok(Checkpoint { shards, tensors, metadata })
    }

    /// The name, type and shape of each tensor that would be loaded, in order of name.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, Dtype, &[usize])> {
        self.tensors.iter().map(|(name, tensor)| (&**name, tensor.dtype, &*tensor.shape))
    }

    /// How many bytes would be loaded.
    pub fn bytes(&self) -> usize {
        self.tensors.values().map(|tensor| tensor.data.len()).sum()
    }

    /// The files that the checkpoint is made of.
    pub fn files(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.shards.iter().map(|shard| &*shard.path)
    }

    /// The free-form text in the files' headers, such as `"format": "pt"`.
    pub fn metadata(&self) -> Option<&HashMap<String, String>> {
        self.metadata.as_ref()
    }

    /// Leaves out the tensors for whose names `keep` is false.
    pub fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        self.tensors.retain(|name, _| keep(name));
    }

    /// Leaves out all of a tensor but these rows, which count along its first axis as it is now.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there is no such tensor or no such rows, or if they are not whole bytes.
    pub fn keep_rows(&mut self, name: &str, rows: Range<usize>) -> Result<()> {
        let refuse = |why: String| {
            Err(Error::invalid(format!("cannot keep rows {rows:?} of {name:?}: {why}")))
        };
        let Some(Tensor { dtype, shape, data }) = self.tensors.get_mut(name) else {
            return refuse("there is no such tensor".into());
        };
        let Some(&count) =
            shape.first().filter(|&&count| rows.start <= rows.end && rows.end <= count)
        else {
            return refuse(format!("its shape is {shape:?}"));
        };
        let row_bits = (8 * data.len()).checked_div(count).unwrap_or(0) as u64;
        let [start, end] = [rows.start, rows.end].map(|row| row as u64 * row_bits);
        if start % 8 != 0 || end % 8 != 0 {
            return refuse(format!("they are not whole bytes of {dtype}"));
        }
        data.bytes = data.bytes.start + start / 8..data.bytes.start + end / 8;
        shape[0] = rows.len();
        Ok(())
    }

    /// Puts each tensor in a lease of its own, through `pool`. It blocks until all have arrived.
    /// `progress` is called on this thread, with how many of the [`bytes`](Self::bytes) have been read.
    ///
    /// # Errors
    ///
    /// Want of device memory, [`Error::File`], or [`Error::Checkpoint`] if a file has changed since
    /// its header was read. What was loaded is then given back.
    pub fn load(
        &self,
        pool: &Pool,
        device: &DevicePool,
        stream: &Arc<CudaStream>,
        progress: impl FnMut(usize),
    ) -> Result<BTreeMap<String, Tensor>> {
        self.upload(|_, len| device.lease(len, stream), pool, stream, never_stops(progress))
    }

    /// As [`load`](Self::load), into `CudaSlice`s of `stream`, for libraries such as candle that must
    /// own one. [`Tensor::into_slice`] gives each its type.
    pub fn load_slices(
        &self,
        pool: &Pool,
        stream: &Arc<CudaStream>,
        progress: impl FnMut(usize),
    ) -> Result<BTreeMap<String, Tensor<CudaSlice<u8>>>> {
        self.upload(
            |_, len| device::allocate_bytes(len, stream),
            pool,
            stream,
            never_stops(progress),
        )
    }

    /// As [`load`](Self::load), into the buffers that `allocate` gives for each name and length in bytes,
    /// such as [`DeviceSpan`](crate::DeviceSpan)s of another library's tensors. It is called on this
    /// thread when a tensor's turn is near, while earlier ones are being read. An error from it or
    /// from `progress` stops the load, and comes back as [`Error::Work`].
    pub fn load_into<D: DevicePtrMut<u8>>(
        &self,
        mut allocate: impl FnMut(&str, usize) -> WorkResult<D>,
        pool: &Pool,
        stream: &Arc<CudaStream>,
        progress: impl FnMut(usize) -> WorkResult,
    ) -> Result<BTreeMap<String, Tensor<D>>> {
        self.upload(|name, len| allocate(name, len).map_err(from_caller), pool, stream, progress)
    }

    /// As [`load_into`](Self::load_into), for buffers in ordinary memory, which several threads fill. It
    /// needs no GPU.
    ///
    /// ```no_run
    /// let model = pinpool::checkpoint::Checkpoint::open("model.safetensors")?;
    /// let tensors = model.load_on_host(|_, len| Ok(vec![0; len]), |_| Ok(()))?;
    /// # Ok::<(), pinpool::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Also [`Error::Invalid`] after [`open_direct`](Self::open_direct), whose reads need whole pages.
    pub fn load_on_host<B: AsMut<[u8]>>(
        &self,
        mut allocate: impl FnMut(&str, usize) -> WorkResult<B>,
        progress: impl FnMut(usize) -> WorkResult,
    ) -> Result<BTreeMap<String, Tensor<B>>> {
        if self.shards.iter().any(|shard| shard.is_direct) {
            return Err(Error::invalid("ordinary memory takes no direct reads; use `open`"));
        }
        let allocate = |name: &str, len| allocate(name, len).map_err(from_caller);
        self.fill(allocate, progress, |ranges, total, read| staging::read_each(ranges, total, read))
    }

    fn upload<D: DevicePtrMut<u8>>(
        &self,
        allocate: impl FnMut(&str, usize) -> Result<D>,
        pool: &Pool,
        stream: &Arc<CudaStream>,
        progress: impl FnMut(usize) -> WorkResult,
    ) -> Result<BTreeMap<String, Tensor<D>>> {
        self.fill(allocate, progress, |ranges, total, read| {
            pool.upload_each(ranges, total, stream, read)
        })
    }

    /// Has `read` fill a buffer for each tensor, in the order of the files. It gets the ranges and their
    /// total length, and reports each piece that it has read.
    fn fill<D>(
        &self,
        mut allocate: impl FnMut(&str, usize) -> Result<D>,
        mut progress: impl FnMut(usize) -> WorkResult,
        mut read: impl for<'a> FnMut(
            &mut dyn Iterator<Item = Result<(Named<'a>, Range<u64>, &'a mut D)>>,
            usize,
            &mut dyn FnMut(usize) -> Result<()>,
        ) -> Result<()>,
    ) -> Result<BTreeMap<String, Tensor<D>>> {
        let mut buffers = Vec::from_iter(self.tensors.iter().map(|_| None));
        let places = self.tensors.iter().map(|(name, tensor)| (&tensor.data, name));
        let mut turns = Vec::from_iter(
            places.zip(&mut buffers).map(|((place, name), buffer)| (place, (name, buffer))),
        );
        turns.sort_unstable_by_key(|(place, _)| (place.file, place.bytes.start, place.bytes.end));
        let (groups, mut done) = (self.groups(), 0);
        for turns in turns.chunk_by_mut(|(a, _), (b, _)| groups[a.file] == groups[b.file]) {
            let mut files = BTreeMap::new();
            for of_one_file in turns.chunk_by(|(a, _), (b, _)| a.file == b.file) {
                let position = of_one_file[0].0.file;
                let (shard, file) = (&self.shards[position], self.shards[position].file()?);
                let cache = (!shard.is_direct).then(|| PageCache::of(&file)).flatten();
                files.insert(position, (file, cache));
            }
            let total = turns.iter().map(|(place, _)| place.len()).sum();
            let mut ranges = turns.iter_mut().map(|(place, (name, buffer))| {
                let path = Some(&*self.shards[place.file].path);
                let (file, cache) = &files[&place.file];
                let file = Named { file, path, cache: cache.as_ref() };
                Ok((file, place.bytes.clone(), buffer.insert(allocate(name, place.len())?)))
            });
            read(&mut ranges, total, &mut |bytes| {
                done += bytes;
                progress(done).map_err(from_caller)
            })?;
            files
                .iter()
                .try_for_each(|(&position, (file, _))| self.shards[position].check(file))?;
        }
        let tensors = self.tensors.iter().zip(buffers).map(|((name, tensor), data)| {
            let data = data.expect("every tensor had its turn");
            (name.clone(), Tensor { dtype: tensor.dtype, shape: tensor.shape.clone(), data })
        });
        Ok(tensors.collect())
    }

    /// For each shard, the number of the group that it is loaded with. A group has only a few that
    /// must be opened again, so if all were kept open there is one group.
    fn groups(&self) -> Vec<usize> {
        let mut closed = 0;
        let group = |shard: &Shard| {
            closed += usize::from(!shard.is_kept_open());
            closed / FEW_FILES
        };
        self.shards.iter().map(group).collect()
    }
}

fn from_caller(cause: Box<dyn std::error::Error + Send + Sync>) -> Error {
    Error::Work { cause }
}

fn never_stops(mut progress: impl FnMut(usize)) -> impl FnMut(usize) -> WorkResult {
    move |done| {
        progress(done);
        Ok(())
    }
}

impl Place {
    fn len(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Checkpoint");
        f.field("files", &Vec::from_iter(self.files()))
            .field("tensors", &self.tensors.len())
            .finish()
    }
}
