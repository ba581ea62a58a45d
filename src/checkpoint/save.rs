//! Writing device tensors to a file that replaces the old one only when it is whole.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    io::{self, Write},
    path::Path,
    sync::Arc,
};

use cudarc::driver::{CudaStream, DevicePtr};
use safetensors::tensor::{Metadata, TensorInfo};
use tempfile::NamedTempFile;

use super::{Tensor, header::LONGEST_HEADER};
use crate::{Error, Pool, Result, staging::Named};

/// Writes named tensors to one safetensors file, through `pool`.
///
/// The bytes go to a new file beside `path`, which takes its place at the end. So a save that fails
/// leaves an older file whole. To outlast a loss of power too, open the file afterwards and call
/// [`sync_all`](std::fs::File::sync_all).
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

    let mut new = beside(path).map_err(failed)?;
    new.as_file_mut().write_all(&header).map_err(failed)?;
    let buffers = Vec::from_iter(tensors.iter().map(|(_, tensor)| &tensor.data));
    pool.download_each(
        &buffers,
        Named { file: new.as_file(), path: Some(path) },
        header.len() as u64,
        stream,
    )?;
    new.persist(path).map(drop).map_err(|error| failed(error.error))
}

/// All that comes before the first tensor.
fn header<D: DevicePtr<u8>>(
    tensors: &[(String, &Tensor<D>)],
    metadata: Option<&HashMap<String, String>>,
) -> Result<Vec<u8>> {
    let (mut names, mut infos, mut end) = (BTreeSet::from(["__metadata__"]), Vec::new(), 0);
    for (name, Tensor { dtype, shape, data }) in tensors {
        if !names.insert(name) {
            return Err(Error::invalid(format!(
                "the name {name:?} is taken; give each tensor its own"
            )));
        }
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &len| bits.checked_mul(len));
        if bits != Some(8 * data.len()) {
            let len = data.len();
            return Err(Error::invalid(format!(
                "the tensor {name:?} has {len} bytes, which is not {shape:?} of {dtype}"
            )));
        }
        let data_offsets = (end, end + data.len());
        infos
            .push((name.clone(), TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets }));
        end += data.len();
    }
    let refused = |why: &dyn std::fmt::Display| {
        Error::invalid(format!("the header cannot be written: {why}"))
    };
    // The crate writes broken JSON for metadata that is empty, if there are no tensors.
    let metadata = metadata.filter(|metadata| !metadata.is_empty()).cloned();
    let header = Metadata::new(metadata, infos).map_err(|error| refused(&error))?;
    let mut text = serde_json::to_vec(&header).map_err(|error| refused(&error))?;
    text.resize(text.len().next_multiple_of(8), b' ');
    match text.len() as u64 {
        len @ ..=LONGEST_HEADER => Ok([&len.to_le_bytes()[..], &text].concat()),
        len => Err(refused(&format!("it has {len} bytes, and readers take {LONGEST_HEADER}"))),
    }
}

/// A new file in the folder of `path`, with the permissions that `path` has or would get.
fn beside(path: &Path) -> io::Result<NamedTempFile> {
    let old = path.metadata().ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "it exists, and is not a regular file",
        ));
    }
    let create = |path: &Path| std::fs::File::create_new(path);
    let new = tempfile::Builder::new().make_in(path.parent().unwrap_or(path), create)?;
    old.map_or(Ok(()), |old| new.as_file().set_permissions(old.permissions()))?;
    Ok(new)
}
