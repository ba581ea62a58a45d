//! Reading one file's header, and saying what is wrong with a file that has none.

use std::{
    fs::File,
    io::{self, Read, Seek},
    path::Path,
};

use safetensors::tensor::Metadata;

use super::malformed;

/// The format's own bound.
pub(super) const LONGEST_HEADER: u64 = 100_000_000;

/// How files begin that are often taken for a checkpoint, and what to say of each.
const MISTAKES: [(&[u8], &str); 5] = [
    (b"version https://git-lfs", "it is a Git LFS pointer, not the weights; run `git lfs pull`"),
    (b"PK\x03\x04", "it is a zip archive, as torch.save writes, and not a safetensors file"),
    (b"GGUF", "it is a GGUF file, not a safetensors file"),
    (b"<!DOCTYPE", "it is a web page, not a safetensors file; download it again"),
    (b"<!doctype", "it is a web page, not a safetensors file; download it again"),
];

/// The file, its header, and the offset from which the header counts.
pub(super) fn read(path: &Path) -> io::Result<(File, Metadata, u64)> {
    // Opening a pipe could wait for ever.
    if !path.metadata()?.is_file() {
        return Err(malformed("it is not a regular file"));
    }
    let (mut file, mut first) = (File::open(path)?, Vec::new());
    let len = file.metadata()?.len();
    (&file).take(32).read_to_end(&mut first)?;
    let header_len = first.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let Some(header_len) = header_len.filter(|&len| len <= LONGEST_HEADER) else {
        let mistake = MISTAKES.iter().find(|(start, _)| first.starts_with(start));
        return Err(malformed(match (mistake, len) {
            (Some((_, problem)), _) => problem.to_string(),
            (None, ..8) => format!("it is truncated: it has only {len} bytes"),
            (None, _) => {
                "it is not a safetensors file: it does not begin with a header's length".into()
            }
        }));
    };
    let start = 8 + header_len;
    if len < start {
        return Err(malformed(format!(
            "it is truncated, or not a safetensors file: it has {len} bytes, and its header alone needs {start}"
        )));
    }
    let mut text = vec![0; header_len as usize];
    file.seek(io::SeekFrom::Start(8))?;
    file.read_exact(&mut text)?;
    let header: Metadata = serde_json::from_slice(&text).map_err(|error| {
        malformed(format!("its header is not that of a safetensors file: {error}"))
    })?;
    match start.saturating_add(header.data_len() as u64) {
        end if len < end => Err(malformed(format!(
            "it is truncated: it has {len} bytes, and its header promises {end}; download it again"
        ))),
        end if len > end => Err(malformed(format!(
            "it is too long: {} bytes follow its last tensor, which ends at {end}; cut them off, or download it again",
            len - end
        ))),
        _ => Ok((file, header, start)),
    }
}
