//! Reading one file's header, and saying what is wrong with a file that has none.

use std::{
    collections::HashMap,
    fmt,
    fs::File,
    io::{self, Read, Seek},
};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};

use super::{Dtype, json, malformed};

/// The format's own bound.
pub(super) const LONGEST_HEADER: u64 = 100_000_000;
/// Axes and entries of metadata take far more memory than text, so they have bounds of their own.
/// NumPy allows 64 axes, and real metadata has at most an entry for each tensor.
pub(super) const MOST_AXES: usize = 256;
pub(super) const MOST_METADATA: usize = 1_000_000;
pub(super) const METADATA_KEY: &str = "__metadata__";

#[derive(Default)]
pub(super) struct Header {
    /// In order of name. Freeing the nodes of a tree would make Wine's heap take quadratic time.
    pub(super) tensors: Vec<(String, Entry)>,
    pub(super) metadata: Option<Metadata>,
    /// The offset in the file from which `data_offsets` count.
    pub(super) start: u64,
}

#[derive(Deserialize)]
#[serde(expecting = "a tensor's dtype, shape and data_offsets")]
pub(super) struct Entry {
    pub(super) dtype: Dtype,
    pub(super) shape: Shape,
    pub(super) data_offsets: (u64, u64),
}

pub(super) struct Shape(pub(super) Vec<usize>);

pub(super) struct Metadata(pub(super) HashMap<String, String>);

/// The first bytes of files that are often mistaken for a checkpoint, each with its error message.
const MISTAKES: [(&[u8], &str); 5] = [
    (b"version https://git-lfs", "it is a Git LFS pointer, not the weights; run `git lfs pull`"),
    (b"PK\x03\x04", "it is a zip archive, as torch.save writes, and not a safetensors file"),
    (b"GGUF", "it is a GGUF file, not a safetensors file"),
    (b"<!DOCTYPE", "it is a web page, not a safetensors file; download it again"),
    (b"<!doctype", "it is a web page, not a safetensors file; download it again"),
];

/// Reads the header of a file of `len` bytes that was just opened.
pub(super) fn read(mut file: &File, len: u64) -> io::Result<Header> {
    let mut first = Vec::new();
    file.take(32).read_to_end(&mut first)?;
    let header_len = first.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let Some(header_len) = header_len.filter(|&len| len <= LONGEST_HEADER) else {
        let mistake = MISTAKES.iter().find(|(start, _)| first.starts_with(start));
        return Err(malformed(match (mistake, len) {
            (Some((_, problem)), _) => problem.to_string(),
            (None, ..8) => format!("it is truncated: it has only {len} bytes"),
            (None, _) if first.get(8) == Some(&b'{') => format!(
                "it is not a safetensors file, or its header is over the limit of {LONGEST_HEADER} bytes"
            ),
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
    let header: Header = json::object(&text).map_err(not_a_header)?;
    drop(text);
    match start.saturating_add(header.data_len()?) {
        end if len < end => Err(malformed(format!(
            "it is truncated: it has {len} bytes, and its header promises {end}; download it again"
        ))),
        end if len > end => Err(malformed(format!(
            "it is too long: {} bytes follow its last tensor, which ends at {end}; cut them off, or download it again",
            len - end
        ))),
        _ => Ok(Header { start, ..header }),
    }
}

fn not_a_header(problem: impl fmt::Display) -> io::Error {
    malformed(format_args!("its header is not that of a safetensors file: {problem}"))
}

/// The size of such a tensor in bytes, or `None` if that overflows or is not a whole number.
pub(super) fn bytes_of(dtype: Dtype, shape: &[usize]) -> Option<usize> {
    let elements = shape.iter().try_fold(1_usize, |count, &len| count.checked_mul(len))?;
    let bits = elements.checked_mul(dtype.bitsize())?;
    bits.is_multiple_of(8).then_some(bits / 8)
}

impl Header {
    /// The length of all tensors, which must follow each other with no gap or overlap.
    fn data_len(&self) -> io::Result<u64> {
        let mut tensors = Vec::from_iter(&self.tensors);
        tensors.sort_unstable_by_key(|(_, entry)| entry.data_offsets);
        tensors.into_iter().try_fold(0, |next, (name, entry)| {
            let Entry { dtype, shape: Shape(shape), data_offsets: (start, end) } = entry;
            if *start != next {
                return Err(not_a_header(format_args!(
                    "the tensor {name:?} starts at {start}, but those before it end at {next}"
                )));
            }
            match bytes_of(*dtype, shape).and_then(|len| start.checked_add(len as u64)) {
                Some(expected) if expected == *end => Ok(expected),
                _ => Err(not_a_header(format_args!(
                    "the tensor {name:?} has bytes {start}..{end}, which are not {shape:?} of {dtype}"
                ))),
            }
        })
    }
}

/// The safetensors crate would first make a tree of the whole text, whatever it holds.
impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(object: D) -> Result<Header, D::Error> {
        object.deserialize_map(Header::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Header;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Header, A::Error> {
        while let Some(name) = entries.next_key::<String>()? {
            match &*name {
                METADATA_KEY => self.metadata = entries.next_value()?,
                _ => self.tensors.push((name, entries.next_value()?)),
            }
        }
        json::sort_and_keep_later(&mut self.tensors);
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(array: D) -> Result<Shape, D::Error> {
        array.deserialize_seq(Shape(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Shape {
    type Value = Shape;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of lengths")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut lengths: A) -> Result<Shape, A::Error> {
        while let Some(len) = lengths.next_element()? {
            if self.0.len() == MOST_AXES {
                return Err(de::Error::custom(format_args!("the limit is {MOST_AXES} axes")));
            }
            self.0.push(len);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Metadata {
    fn deserialize<D: Deserializer<'de>>(object: D) -> Result<Metadata, D::Error> {
        // A map would take three times as much memory while it grows.
        let mut pairs = Vec::new();
        json::for_each_pair(object, |key, value| {
            if pairs.len() == MOST_METADATA {
                return Err(format!("the limit is {MOST_METADATA} entries of metadata"));
            }
            pairs.push((key, value));
            Ok(())
        })?;
        Ok(Metadata(HashMap::from_iter(pairs)))
    }
}
