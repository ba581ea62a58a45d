//! A `.npy` file as equal records: the rows along its first axis.

use std::{
    fs::File,
    io::{self, BufWriter, Read, Seek},
    ops::Range,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar, WriteOptions, WriterBuilder};
use pinpool::{Loader, LoaderBuilder};

pub struct Records {
    file: File,
    start: u64,
    pub count: usize,
    /// Bytes in each record.
    pub size: usize,
    /// Bytes in each element, and where in one the big-endian numbers are.
    item: usize,
    big_endian: Vec<Range<usize>>,
}

impl Records {
    pub fn open(path: &Path) -> Result<Records> {
        Records::read_header(path).with_context(|| format!("cannot load {}", path.display()))
    }

    fn read_header(path: &Path) -> Result<Records> {
        let (mut file, mut magic) = (File::open(path)?, Vec::new());
        (&file).take(6).read_to_end(&mut magic)?;
        ensure!(magic == b"\x93NUMPY", "it is not a .npy file; write one with numpy.save");
        file.rewind()?;
        let header = match NpyHeader::from_reader(&file) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                bail!("it is truncated, within its header")
            }
            header => header.with_context(|| why_unreadable(&file))?,
        };
        let Some((&count, rest)) = header.shape().split_first() else {
            bail!("it holds one scalar, not an array of records");
        };
        ensure!(
            header.order() == Order::C || rest.is_empty(),
            "it is Fortran-ordered, so its records are scattered; save numpy.ascontiguousarray of it"
        );
        let item = header.dtype().num_bytes().context("it holds Python objects; save numbers")?;
        let size = rest.iter().fold(item as u64, |size, &len| size.saturating_mul(len));
        ensure!(count > 0 && size > 0, "it is empty: its shape is {:?}", header.shape());
        let (start, len) = (file.stream_position()?, file.metadata()?.len());
        let needed = size.saturating_mul(count).saturating_add(start);
        ensure!(
            len >= needed,
            "it is truncated: it has {len} bytes, and its header promises {needed}"
        );
        let mut big_endian = Vec::new();
        find_big_endian(&header.dtype(), 0, &mut big_endian);
        Ok(Records { file, start, count: count as usize, size: size as usize, item, big_endian })
    }

    /// Writes a file of random records.
    pub fn write_sample(file: &File, count: usize, size: usize) -> Result<()> {
        let shape = [count as u64, size as u64 / 8];
        let options = WriteOptions::<u64>::new().default_dtype().shape(&shape);
        let (mut writer, mut rng) =
            (options.writer(BufWriter::new(file)).begin_nd()?, fastrand::Rng::with_seed(0));
        writer.extend((0..count * size / 8).map(|_| rng.u64(..)))?;
        Ok(writer.finish()?)
    }

    /// Every record's index once, in an order that depends on the seed.
    pub fn shuffled(&self, seed: u64) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.count).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        order
    }

    /// Starts one pass over all records, in the order of [`Self::shuffled`].
    pub fn epoch(
        self: &Arc<Self>,
        builder: &LoaderBuilder,
        seed: u64,
        batch: usize,
    ) -> Result<Loader> {
        let (records, order) = (Arc::clone(self), self.shuffled(seed));
        Ok(builder.start(order.len().div_ceil(batch), move |index, draft| {
            let indices = &order[index * batch..order.len().min((index + 1) * batch)];
            let mut parts = draft.part::<u8>("records", indices.len() * records.size).lease()?;
            Ok(records.read(indices, parts.take("records")?)?)
        })?)
    }

    #[allow(dead_code, reason = "the benchmark shares this file")]
    pub fn is_swapped(&self) -> bool {
        !self.big_endian.is_empty()
    }

    /// Reads these records, one after the other, into `buffer`. Numbers come out little-endian, as
    /// a GPU needs them.
    pub fn read(&self, indices: &[usize], buffer: &mut [u8]) -> Result<()> {
        for (&index, place) in indices.iter().zip(buffer.chunks_exact_mut(self.size)) {
            let offset = self.start + (index * self.size) as u64;
            read_exact_at(&self.file, place, offset)
                .map_err(|error| anyhow!("cannot read record {index}: {error}"))?;
            for number in &self.big_endian {
                place.chunks_exact_mut(self.item).for_each(|item| item[number.clone()].reverse());
            }
        }
        Ok(())
    }
}

/// Lists the big-endian numbers in a value of this type that starts at byte `at`, and returns its end.
fn find_big_endian(dtype: &DType, at: usize, found: &mut Vec<Range<usize>>) -> usize {
    match dtype {
        DType::Record(fields) => {
            fields.iter().fold(at, |at, field| find_big_endian(&field.dtype, at, found))
        }
        DType::Array(len, inner) if inner.num_bytes() != Some(0) => {
            (0..*len).fold(at, |at, _| find_big_endian(inner, at, found))
        }
        DType::Array(..) => at,
        DType::Plain(plain) => {
            let len = plain.num_bytes().unwrap_or(0);
            let width = match plain.type_char() {
                TypeChar::Complex => len / 2,
                TypeChar::UnicodeStr => 4,
                TypeChar::ByteStr | TypeChar::RawData => 1,
                _ => len,
            };
            if plain.endianness() == Endianness::Big && width > 1 {
                found.extend((at..at + len).step_by(width).map(|start| start..start + width));
            }
            at + len
        }
    }
}

/// Looks at a header that the parser has refused for what NumPy writes and the parser lacks.
fn why_unreadable(mut file: &File) -> String {
    let mut start = Vec::new();
    _ = file.rewind().and_then(|()| file.take(1 << 20).read_to_end(&mut start));
    // The header is one line, and the bytes before it may hold a newline too.
    let header = start.get(12..).unwrap_or_default();
    let text = header.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let problem = if !text.is_ascii() {
        "a field's name has a letter outside ASCII"
    } else if text.windows(3).any(|three| three == b"(('") {
        "a field has a title"
    } else {
        return "its .npy header cannot be read".into();
    };
    format!(
        "{problem}, which is not supported; save it again with plain names: \
         numpy.save(path, a.astype([(f'f{{i}}', a.dtype[i]) for i in range(len(a.dtype))]))"
    )
}

#[cfg(unix)]
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    let count = std::os::windows::fs::FileExt::seek_read(file, buffer, offset)?;
    if count == buffer.len() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
