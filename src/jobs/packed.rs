//! Floating-point numbers that wait in the pool, and cross the link, in fewer bytes.

use std::{fmt, marker::PhantomData, ptr, slice, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DevicePtrMut};

use crate::base::{
    codec::{self, Entry, TILE},
    error::{Error, Result},
    os::threads,
};
use crate::cuda::{
    Coding, Direction, Event, Fault, Rows,
    flight::{self, HostBuffer, InFlight, Owned, Tables},
    order::Marker,
};
use crate::pools::{
    device,
    host::{Lease, Pool, SharedLease},
};

/// How many tiles a thread of the host takes at a time.
const SHARE: usize = 32;

/// Numbers that are packed with no loss, from [`Pool::pack`]. They upload faster than the link could carry
/// them, and every pattern of bits comes back.
///
/// Weights in bfloat16 take about two thirds of their size, and those in float16, float8 and float32 about 0.85.
/// The type is found from the data, so `T` may be `u8`, and a buffer may mix types. Data that would gain
/// under a tenth stays plain. Clones share one lease. The form is no file format, so its bytes are not given out.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, stream) = (pinpool::Pool::new(&ctx)?, ctx.new_stream()?);
/// let mut weights = stream.alloc_zeros::<u16>(1 << 20)?;
/// let packed = pool.pack(&weights, &stream)?;
/// assert!(packed.bytes() < 2 * packed.len());
/// packed.clone().upload(&mut weights, &stream)?; // as often as they are needed
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone)]
pub struct Packed<T: Pod> {
    /// The table if there are tiles, then the packed tiles, and then the bytes that are left plain.
    lease: SharedLease<u8>,
    tiles: usize,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl Pool {
    /// Packs all of `src` into a lease, with a kernel. It blocks until that has ended.
    ///
    /// The first call for a context loads the kernel, which waits for all work on that GPU, and so does
    /// the first [`upload`](Packed::upload). Both need a driver for CUDA 12.0 or later.
    ///
    /// # Errors
    ///
    /// As for [`lease`](Self::lease) and [`Lease::download`].
    pub fn pack<T: Pod, D: DevicePtr<T>>(
        &self,
        src: &D,
        stream: &Arc<CudaStream>,
    ) -> Result<Packed<T>> {
        let tiles = src.num_bytes() / TILE;
        let lens = self.lease::<u32>(tiles)?;
        let Some(lens_at) = lens.device_address(stream.context()).filter(|_| tiles > 0) else {
            let mut plain = vec![T::zeroed(); src.len()];
            self.download_slice(src, &mut plain, stream)?;
            return self.pack_slice(&plain);
        };
        let measuring = flight::launch(lens, stream, |launch| {
            let plain = launch.submission.read(src)?;
            // SAFETY: `src` has that many tiles and the lease as many lengths, and the launch keeps both.
            unsafe { Coding::Measure { plain, lens: lens_at }.launch(tiles, stream.into()) }?;
            launch.queued = true;
            Ok(())
        });
        let lens = measuring.map_err(Error::without_buffer)?.wait()?.to_vec();

        let (lease, tiles) = self.lease_for(&lens, src.num_bytes())?;
        let table = lease.device_address(stream.context()).expect("the pool's other lease had one");
        let packing = flight::launch(lease, stream, |launch| {
            let (plain, (host, len)) = (launch.submission.read(src)?, launch.extent());
            let (packed, left) =
                (table + table_bytes(tiles) as u64, src.num_bytes() - tiles * TILE);
            // SAFETY: the lease starts with the table, and has room for the tiles in it and for what is left.
            // The launch keeps it and `src`.
            unsafe {
                if tiles > 0 {
                    Coding::Pack { plain, packed, table }.launch(tiles, stream.into())?;
                    launch.queued = true;
                }
                let rest = Rows::one(host + len - left, plain + (tiles * TILE) as u64, left);
                launch.copy(Direction::Down, rest)
            }
        });
        Ok(Packed::new(packing.map_err(Error::without_buffer)?.wait()?, tiles, src.len()))
    }

    /// As [`pack`](Self::pack), from the host's memory and on its cores. It needs no GPU, and is far slower.
    ///
    /// ```
    /// # let pool = pinpool::Pool::builder().limit(16 * pinpool::MIB).build_unpinned()?;
    /// let (weights, mut back) = ([0.02_f32; 100_000], [0.0; 100_000]);
    /// pool.pack_slice(&weights)?.unpack(&mut back)?;
    /// assert_eq!(back, weights);
    /// # Ok::<(), pinpool::Error>(())
    /// ```
    pub fn pack_slice<T: Pod>(&self, src: &[T]) -> Result<Packed<T>> {
        let plain: &[u8] = bytemuck::cast_slice(src);
        let mut lens = vec![0; plain.len() / TILE];
        for_each_tile(plain.chunks(TILE).zip(&mut lens), |(tile, len)| {
            *len = codec::measure(tile) as u32;
        });
        let (mut lease, tiles) = self.lease_for(&lens, plain.len())?;
        let mut rest = &mut lease[table_bytes(tiles)..];
        let places = lens[..tiles].iter().filter_map(|&len| rest.split_off_mut(..len as usize));
        for_each_tile(plain.chunks(TILE).zip(places), |(tile, packed)| codec::encode(tile, packed));
        rest.copy_from_slice(&plain[tiles * TILE..]);
        Ok(Packed::new(lease, tiles, src.len()))
    }

    /// A lease that starts with the table for tiles of these lengths, and how many of them are to be packed.
    fn lease_for(&self, lens: &[u32], plain: usize) -> Result<(Lease<u8>, usize)> {
        let gain: usize = lens.iter().map(|&len| TILE - len as usize).sum();
        let bytes = table_bytes(lens.len()) + plain - gain;
        if lens.is_empty() || 10 * bytes > 9 * plain {
            return Ok((self.lease(plain)?, 0));
        }
        let mut lease = self.lease::<u8>(bytes)?;
        lease[..table_bytes(lens.len())].copy_from_slice(bytemuck::cast_slice(&codec::table(lens)));
        Ok((lease, lens.len()))
    }
}

impl<T: Pod> Packed<T> {
    fn new(lease: Lease<u8>, tiles: usize, len: usize) -> Packed<T> {
        Packed { lease: lease.into_shared(), tiles, len, element: PhantomData }
    }

    /// How many elements it stands for.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it stands for none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many bytes it takes in the pool, and on the link.
    pub fn bytes(&self) -> usize {
        self.lease.len()
    }

    /// Queues a copy to the start of `dst`, and a kernel that unpacks it there. Apart from `dst`, that takes
    /// a thousandth of its size on the device. To keep the link busy meanwhile, use two streams in turn.
    ///
    /// # Errors
    ///
    /// As for [`Lease::upload`].
    pub fn upload<D: DevicePtrMut<T>>(
        self,
        dst: &mut D,
        stream: &Arc<CudaStream>,
    ) -> Result<InFlight<Packed<T>>> {
        flight::launch(self, stream, |launch| {
            let (packed, (host, bytes)) = (launch.buffer(), launch.extent());
            Error::check_len("device buffer", dst.len(), packed.len)?;
            let (tiles, split, end) =
                (packed.tiles, table_bytes(packed.tiles), packed.len * size_of::<T>());
            // It is freed on this stream, and so after the kernel.
            let scratch = (tiles > 0).then(|| device::allocate_bytes(split, stream)).transpose()?;
            let (room, rest) = (launch.submission.write(dst)?, bytes - split);
            // SAFETY: the lease has the table and then the rest, which is no longer than the plain bytes.
            // Those fit `dst`, which the submission has taken, and the table fits the scratch.
            unsafe {
                launch.copy(
                    Direction::Up,
                    Rows::one(host + split, room + (end - rest) as u64, rest),
                )?;
                let Some(scratch) = &scratch else { return Ok(()) };
                let (table, _in_use) = scratch.device_ptr(stream);
                launch.copy(Direction::Up, Rows::one(host, table, split))?;
                Ok(Coding::Unpack { room, table }.launch(tiles, stream.into())?)
            }
        })
    }

    /// Unpacks to the start of `dst`, on the host's cores.
    ///
    /// # Errors
    ///
    /// [`Error::TooShort`].
    pub fn unpack(&self, dst: &mut [T]) -> Result<()> {
        Error::check_len("buffer", dst.len(), self.len)?;
        let (table, mut rest) = self.parts();
        let plain: &mut [u8] = bytemuck::cast_slice_mut(&mut dst[..self.len]);
        let (tiles, left) = plain.split_at_mut(self.tiles * TILE);
        let lens = bytemuck::pod_align_to::<_, Entry>(table)
            .1
            .array_windows()
            .map(|[one, next]| next[0] - one[0]);
        let places = lens.filter_map(|len| rest.split_off(..len as usize));
        for_each_tile(tiles.chunks_mut(TILE).zip(places), |(tile, packed)| {
            codec::decode(packed, tile)
        });
        left.copy_from_slice(rest);
        Ok(())
    }

    /// The table, which is empty if all is plain, and the rest. They are for the Python package, which
    /// makes the copies by itself.
    #[doc(hidden)]
    pub fn parts(&self) -> (&[u8], &[u8]) {
        self.lease.split_at(table_bytes(self.tiles))
    }

    /// The second half of [`upload`](Self::upload), on the host if there is no stream.
    ///
    /// # Safety
    ///
    /// `room` is as long as the plain bytes, and ends with a copy of the rest. `table` is a new copy of the
    /// table, aligned to 16. Both stay, and have no other use, until this has run.
    #[doc(hidden)]
    pub unsafe fn unpack_in_place(
        &self,
        room: u64,
        table: u64,
        stream: Option<&Arc<CudaStream>>,
    ) -> Result<()> {
        let (tiles, at) =
            (self.tiles, |address: u64| ptr::with_exposed_provenance_mut::<u8>(address as usize));
        // SAFETY: the caller answers for both, which cover this many tiles.
        unsafe {
            match stream {
                _ if tiles == 0 => {}
                Some(stream) => Coding::Unpack { room, table }.launch(tiles, stream.into())?,
                None => codec::decode_in_place(
                    slice::from_raw_parts(at(table).cast(), tiles + 1),
                    slice::from_raw_parts_mut(at(room), tiles * TILE),
                ),
            }
        }
        Ok(())
    }
}

fn table_bytes(tiles: usize) -> usize {
    if tiles == 0 { 0 } else { (tiles + 1) * size_of::<Entry>() }
}

fn for_each_tile<P: Send>(tiles: impl Iterator<Item = P>, work: impl Fn(P) + Sync) {
    let mut tiles = Vec::from_iter(tiles.map(Some));
    let count = (tiles.len() / SHARE).min(threads::cores());
    threads::share_out(tiles.chunks_mut(SHARE), count, |share| {
        share.iter_mut().filter_map(Option::take).for_each(&work);
    });
}

impl<T: Pod> HostBuffer for Packed<T> {
    type Item = u8;

    fn extent(&self) -> (usize, usize) {
        self.lease.extent()
    }

    fn is_managed(&self) -> bool {
        self.lease.is_managed()
    }

    fn tables(&self) -> Option<&dyn Tables> {
        None
    }

    fn device_address(&self, context: &CudaContext) -> Option<u64> {
        self.lease.device_address(context)
    }
}

impl<T: Pod> Owned for Packed<T> {
    fn elements(&self) -> usize {
        self.len
    }

    fn prepare(&self, context: &Arc<CudaContext>) -> Result<Arc<Event>> {
        self.lease.prepare(context)
    }

    fn work_ended(&self, event: Arc<Event>) {
        self.lease.work_ended(event);
    }

    fn abandon(self, marker: Marker) {
        self.lease.abandon(marker);
    }

    fn lose(self, fault: Fault) {
        self.lease.lose(fault);
    }
}

/// Two are equal if they stand for the same bits, wherever each was packed.
impl<T: Pod> PartialEq for Packed<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.len, self.parts()) == (other.len, other.parts())
    }
}

impl<T: Pod> Eq for Packed<T> {}

impl<T: Pod> fmt::Debug for Packed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packed").field("len", &self.len).field("bytes", &self.bytes()).finish()
    }
}
