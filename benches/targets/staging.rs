//! Copies of ordinary memory, beside the driver's own staging: alone, on few cores, and among other ranks.

use std::{
    io::{BufRead, BufReader, Write, stdin},
    process::{Command, Stdio},
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use pinpool::{
    GIB, MIB, Pool,
    cudarc::driver::{CudaSlice, CudaStream, DevicePtr},
};

use crate::{
    Gpu,
    copies::{random, raw_download, raw_upload},
    report::{SAMPLES, row},
};

const RIVALS: [&str; 2] = ["driver", "pinpool"];
/// What each rank of a crowd moves in a sample, in copies of one size.
const RANK_BYTES: usize = 256 * MIB;

struct Copier {
    pool: Pool,
    stream: Arc<CudaStream>,
    slice: CudaSlice<u8>,
    /// One for each rival, which would otherwise find its lines in the caches of the other's cores.
    hosts: [Vec<u8>; 2],
}

impl Copier {
    fn new(gpu: &Gpu, len: usize) -> Result<Copier> {
        let (stream, host) = (gpu.new_stream()?, random(len));
        let (pool, slice) =
            (Pool::builder().limit(256 * MIB).build(gpu)?, stream.clone_htod(&host)?);
        Ok(Copier { pool, stream, slice, hosts: [host.clone(), host] })
    }

    /// Copies the part that is `len` long at `at`, which leaves both sides as they were.
    fn copy(&mut self, rival: &str, way: &str, at: usize, len: usize) -> Result<()> {
        let Copier { pool, stream, slice, hosts } = self;
        let (host, mut view) = (
            &mut hosts[usize::from(rival == "driver")][at..at + len],
            slice.slice_mut(at..at + len),
        );
        match (rival, way) {
            ("driver", "upload") => raw_upload(view.device_ptr(stream).0, host, stream)?,
            ("driver", _) => raw_download(host, view.device_ptr(stream).0, stream)?,
            (_, "upload") => return Ok(pool.upload_slice(host, &mut view, stream)?),
            _ => return Ok(pool.download_slice(&view, host, stream)?),
        }
        Ok(stream.synchronize()?)
    }
}

/// One copy at a time, in turns with the driver's, so the workers have gone to sleep before each.
pub fn sizes(gpu: &Gpu) -> Result<()> {
    let mut copier = Copier::new(gpu, GIB)?;
    for mib in [1, 2, 3, 4, 8, 16, 64, 256, 1024] {
        for way in ["upload", "download"] {
            let (len, mut rates) = (mib * MIB, [Vec::new(), Vec::new()]);
            for turn in 0..2 * (1 + SAMPLES.max(63 / mib)) {
                let started = Instant::now();
                copier.copy(RIVALS[turn % 2], way, 0, len)?;
                rates[turn % 2].push(len as f64 / 1e9 / started.elapsed().as_secs_f64());
            }
            for (rival, rates) in RIVALS.into_iter().zip(rates) {
                row(&format!("staged_{way}/{mib}MiB/{rival}"), "GB/s", rates.into_iter().skip(1));
            }
        }
    }
    ensure!(copier.hosts[0] == random(GIB), "a staged copy moved a wrong byte");
    Ok(())
}

/// Makes the copies that each line of the input names, and answers with a line.
pub fn rank(gpu: &Gpu) -> Result<()> {
    let mut copier = Copier::new(gpu, RANK_BYTES)?;
    for line in stdin().lines() {
        let line = line?;
        let [rival, way, mib] =
            Vec::from_iter(line.split(' ')).try_into().ok().context("three words")?;
        let len = mib.parse::<usize>()? * MIB;
        (0..RANK_BYTES).step_by(len).try_for_each(|at| copier.copy(rival, way, at, len))?;
        println!("done");
    }
    ensure!(copier.hosts[0] == random(RANK_BYTES), "a staged copy moved a wrong byte");
    Ok(())
}

/// The rate of all ranks together, from when they are told to start until the last has ended.
fn crowd(name: &str, ranks: usize, cores: usize) -> Result<()> {
    let start = |_| {
        let mut command = Command::new("taskset");
        command
            .arg("-c")
            .arg(format!("0-{}", cores - 1))
            .arg(std::env::current_exe()?)
            .arg("--rank");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().expect("piped")).lines();
        anyhow::Ok((child, answers))
    };
    let mut children = (0..ranks).map(start).collect::<Result<Vec<_>>>()?;
    for (mib, way) in [4, 16, 256].into_iter().flat_map(|mib| [(mib, "upload"), (mib, "download")])
    {
        let mut rates = [Vec::new(), Vec::new()];
        for turn in 0..2 * (1 + SAMPLES) {
            let (order, started) = (format!("{} {way} {mib}\n", RIVALS[turn % 2]), Instant::now());
            for (child, _) in &mut children {
                child.stdin.as_mut().expect("piped").write_all(order.as_bytes())?;
            }
            for (_, answers) in &mut children {
                answers.next().context("a rank has ended")??;
            }
            rates[turn % 2]
                .push((ranks * RANK_BYTES) as f64 / 1e9 / started.elapsed().as_secs_f64());
        }
        for (rival, rates) in RIVALS.into_iter().zip(rates) {
            row(&format!("{name}/{way}/{mib}MiB/{rival}"), "GB/s", rates.into_iter().skip(1));
        }
    }
    for (mut child, _) in children {
        ensure!(child.wait()?.success(), "a rank has failed");
    }
    Ok(())
}

pub fn crowded(_: &Gpu) -> Result<()> {
    crowd("eight_ranks", 8, 16)?;
    crowd("two_cores", 1, 2)?;
    crowd("four_cores", 1, 4)
}
