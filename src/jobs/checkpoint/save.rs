//! Writing device tensors to a file that replaces the old one only when it is whole.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    io::Write,
    ops::Range,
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
use crate::base::{
    error::{Error, Result},
    os::durable,
    sizes::MIB,
};
use crate::jobs::staging::Named;
use crate::pools::host::Pool;

/// Writing back to the disk starts after each step of this size, so the final sync has little left
/// to do. A step is large enough for the file system to keep the file contiguous.
const WRITE_BACK_STEP: u64 = 16 * MIB as u64;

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
    let mut tensors = Vec::from_iter(
        tensors.into_iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor)),
    );
    // The reference library's order. With the widest types first, every tensor is aligned for its own.
    tensors.sort_by(|(a, first), (b, second)| {
        (Reverse(first.dtype), a).cmp(&(Reverse(second.dtype), b))
    });
    let (path, header) = (path.as_ref(), header(&tensors, metadata)?);
    let failed = |cause| Error::Checkpoint { action: "save", path: path.into(), cause };

    let mut new = Replacement::new(path).map_err(failed)?;
    new.file.write_all(&header).map_err(failed)?;
    let buffers = Vec::from_iter(tensors.iter().map(|(_, tensor)| &tensor.data));
    let write_back = |written: Range<u64>| {
        let [start, end] = [written.start, written.end].map(|at| at - at % WRITE_BACK_STEP);
        if start < end {
            durable::start_write_back(&new.file, start..end);
        }
    };
    let file = Named { file: &new.file, path: Some(path) };
    pool.download_each(&buffers, file, header.len() as u64, stream, write_back)?;
    new.commit().map_err(failed)
}

/// All that comes before the first tensor.
fn header<D: DevicePtr<u8>>(
    tensors: &[(String, &Tensor<D>)],
    metadata: Option<&HashMap<String, String>>,
) -> Result<Vec<u8>> {
    let (mut names, mut infos, mut end) = (BTreeSet::from([METADATA_KEY]), Vec::new(), 0);
    for (name, Tensor { dtype, shape, data }) in tensors {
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
        if bytes_of(*dtype, shape) != Some(data.len()) {
            let len = data.len();
            return Err(Error::invalid(format!(
                "the tensor {name:?} has {len} bytes, which is not {shape:?} of {dtype}"
            )));
        }
        let data_offsets = (end, end + data.len());
        infos.push((&**name, TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets }));
        end += data.len();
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
        len @ ..=LONGEST_HEADER => Ok([&len.to_le_bytes()[..], &text].concat()),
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
