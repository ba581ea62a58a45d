//! Writing device tensors to a file that replaces the old one only when it is whole.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    path::Path,
    sync::Arc,
};

use cudarc::driver::{CudaStream, DevicePtr};
use safetensors::tensor::TensorInfo;
use serde::{Serializer, ser::SerializeMap};

use super::{
    Tensor,
    header::{LONGEST_HEADER, METADATA_KEY, MOST_AXES, MOST_METADATA, bytes_of},
    replace::Replacement,
};
use crate::base::error::{Error, Result};
use crate::cuda::flight::InFlight;
use crate::pools::host::{Lease, Pool};

/// Writes named tensors to one safetensors file, through `pool`. The same tensors and metadata always
/// give the same bytes.
///
/// The bytes go to a new file, which is synced and then takes the place of `path`. So whether the save
/// fails, the process is killed or the power is lost, `path` has the older file or the new one, whole.
/// Once this has returned it has the new one. If `path` is a symbolic link, the link is replaced, and
/// the file that it led to is left alone.
///
/// A save that is killed leaves nothing behind, if the file system has Linux's `O_TMPFILE`. Otherwise
/// it leaves a hidden file, which a later save to that folder removes.
///
/// Where Windows refuses to replace a file that is in use, the older one is moved aside first, so `path` is
/// missing for an instant. If a program has opened it in a way that forbids that too, the save fails.
///
/// # Errors
///
/// [`Error::Invalid`] for a name that is used twice, or a tensor whose data is not as long as its
/// shape says. [`Error::File`] for a full disk, and [`Error::Checkpoint`] if `path` cannot be written.
pub fn save<'a, D: DevicePtr<u8> + 'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor<D>)>,
    metadata: Option<&HashMap<String, String>>,
    pool: &Pool,
    stream: &Arc<CudaStream>,
) -> Result<()> {
    let (header, buffers) = lay_out(tensors, metadata)?;
    let mut new = Replacement::new(path)?;
    new.write(&header)?;
    new.download(&buffers, pool, stream)?;
    new.commit()
}

/// Starts copying the file that [`save`] would write into one lease, and does not wait. It has the tensors
/// as they are at this point of `stream`, so later work may change them. Any thread can then write it.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, stream) = (pinpool::Pool::new(&ctx)?, ctx.new_stream()?);
/// # let tensors = std::collections::BTreeMap::<String, pinpool::checkpoint::Tensor>::new();
/// use pinpool::checkpoint::{self, Occupant, Replacement};
///
/// let snapshot = checkpoint::snapshot(&tensors, None, &pool, &stream)?;
/// let earlier = Occupant::of("latest.safetensors");
/// let saving = std::thread::spawn(move || {
///     let mut file = Replacement::new("latest.safetensors")?;
///     file.write(&snapshot.wait()?)?;
///     file.commit_over(&earlier) // A later save that has overtaken this one stays.
/// });
/// // Training goes on here.
/// saving.join().unwrap()?;
/// # Ok::<(), pinpool::Error>(())
/// ```
///
/// # Errors
///
/// [`Error::Invalid`] as for `save`, and those of [`Pool::lease`].
pub fn snapshot<'a, D: DevicePtr<u8> + 'a>(
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor<D>)>,
    metadata: Option<&HashMap<String, String>>,
    pool: &Pool,
    stream: &Arc<CudaStream>,
) -> Result<InFlight<Lease<u8>>> {
    let (header, buffers) = lay_out(tensors, metadata)?;
    pool.download_joined(&header, &buffers, stream)
}

/// The header, and the tensors' data in the order that follows it.
fn lay_out<'a, D: DevicePtr<u8> + 'a>(
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor<D>)>,
    metadata: Option<&HashMap<String, String>>,
) -> Result<(Vec<u8>, Vec<&'a D>)> {
    let tensors = Vec::from_iter(tensors);
    let sized = tensors.iter().map(|(name, Tensor { dtype, shape, data })| {
        (name.as_ref(), Tensor { dtype: *dtype, shape: shape.clone(), data: data.len() })
    });
    let (header, order) = header(sized, metadata)?;
    Ok((header, Vec::from_iter(order.into_iter().map(|position| &tensors[position].1.data))))
}

/// All that comes before the first tensor of a safetensors file, for a caller that writes the rest itself.
/// Each tensor's `data` is its length in bytes. With it come the tensors' positions in `tensors`, in the
/// order in which their bytes must follow.
///
/// # Errors
///
/// [`Error::Invalid`], as for [`save`].
pub fn header<'a>(
    tensors: impl IntoIterator<Item = (&'a str, Tensor<usize>)>,
    metadata: Option<&HashMap<String, String>>,
) -> Result<(Vec<u8>, Vec<usize>)> {
    let mut tensors = Vec::from_iter(tensors.into_iter().enumerate());
    // The reference library's order. With the widest types first, every tensor is aligned for its own.
    tensors.sort_by_key(|&(_, (name, Tensor { dtype, .. }))| (Reverse(dtype), name));
    let order = Vec::from_iter(tensors.iter().map(|&(position, _)| position));
    let (mut names, mut infos, mut end) = (BTreeSet::from([METADATA_KEY]), Vec::new(), 0);
    for (_, (name, Tensor { dtype, shape, data: len })) in tensors {
        if !names.insert(name) {
            return Err(Error::invalid(format!(
                "the name {name:?} is taken; give each tensor its own"
            )));
        }
        if shape.len() > MOST_AXES {
            let axes = shape.len();
            return Err(Error::invalid(format!(
                "the tensor {name:?} has {axes} axes, and the limit is {MOST_AXES}"
            )));
        }
        if bytes_of(dtype, &shape) != Some(len) {
            return Err(Error::invalid(format!(
                "the tensor {name:?} has {len} bytes, which is not {shape:?} of {dtype}"
            )));
        }
        let start = end;
        end = len
            .checked_add(start)
            .ok_or_else(|| Error::invalid("the tensors' lengths overflow"))?;
        infos.push((name, TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let refused = |why: &dyn std::fmt::Display| {
        Error::invalid(format!("the header cannot be written: {why}"))
    };
    if let Some(entries) = metadata.map(HashMap::len).filter(|&entries| entries > MOST_METADATA) {
        return Err(refused(&format!(
            "it has {entries} entries of metadata, and the limit is {MOST_METADATA}"
        )));
    }
    let mut text = to_json(metadata, &infos).map_err(|error| refused(&error))?;
    text.resize(text.len().next_multiple_of(8), b' ');
    match text.len() as u64 {
        len @ ..=LONGEST_HEADER => Ok(([&len.to_le_bytes()[..], &text].concat(), order)),
        len => Err(refused(&format!("it has {len} bytes, and readers take {LONGEST_HEADER}"))),
    }
}

/// The reference library's text, but with the metadata in order of key, where it has a random order.
fn to_json(
    metadata: Option<&HashMap<String, String>>,
    tensors: &[(&str, TensorInfo)],
) -> serde_json::Result<Vec<u8>> {
    let mut json = serde_json::Serializer::new(Vec::new());
    let mut object = json.serialize_map(None)?;
    if let Some(metadata) = metadata {
        object.serialize_entry(METADATA_KEY, &BTreeMap::from_iter(metadata))?;
    }
    tensors.iter().try_for_each(|(name, info)| object.serialize_entry(name, info))?;
    object.end()?;
    Ok(json.into_inner())
}
