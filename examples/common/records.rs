//! A `.npy` file as equal records: the rows along its first axis.

use std::{
    fs::File,
    io::{self, BufWriter, Read, Seek},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use npyz::{NpyHeader, Order, WriteOptions, WriterBuilder};

pub struct Records {
    file: File,
    start: u64,
    pub count: usize,
    /// Bytes in each record.
    pub size: usize,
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
            header => header.context("its .npy header cannot be read")?,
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
        Ok(Records { file, start, count: count as usize, size: size as usize })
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

    /// Reads these records, one after the other, into `buffer`.
    pub fn read(&self, indices: &[usize], buffer: &mut [u8]) -> Result<()> {
        for (&index, place) in indices.iter().zip(buffer.chunks_exact_mut(self.size)) {
            let offset = self.start + (index * self.size) as u64;
            read_exact_at(&self.file, place, offset)
                .with_context(|| format!("cannot read record {index}"))?;
        }
        Ok(())
    }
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
