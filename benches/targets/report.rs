//! Taking samples, and printing them.

use std::time::Instant;

use anyhow::Result;

/// Samples of each figure, after one more to warm up.
pub const SAMPLES: usize = 7;

/// Prints a figure, and returns its median.
pub fn row(name: &str, unit: &str, samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    let (median, least, most) =
        (samples[samples.len() / 2], samples[0], samples[samples.len() - 1]);
    println!("{name}\t{median:.3}\t{least:.3}\t{most:.3}\t{unit}");
    median
}

pub fn sample(name: &str, unit: &str, mut measure: impl FnMut() -> f64) -> f64 {
    measure();
    row(name, unit, (0..SAMPLES).map(|_| measure()))
}

/// How seconds become a figure.
#[derive(Clone, Copy)]
pub enum Per {
    /// Nanoseconds for each of this many calls.
    Calls(usize),
    /// Gigabytes a second, for this many bytes.
    Bytes(usize),
}

pub type Rival<'a> = (&'a str, &'a mut dyn FnMut() -> Result<()>);

/// Times the rivals in turns, so that drift in the machine falls on all alike.
pub fn race(name: &str, per: Per, rivals: &mut [Rival<'_>]) -> Result<()> {
    let mut seconds = vec![Vec::new(); rivals.len()];
    for _ in 0..=SAMPLES {
        for ((_, run), seconds) in rivals.iter_mut().zip(&mut seconds) {
            let started = Instant::now();
            run()?;
            seconds.push(started.elapsed().as_secs_f64());
        }
    }
    for ((rival, _), seconds) in rivals.iter().zip(seconds) {
        let (name, seconds) = (format!("{name}/{rival}"), seconds.into_iter().skip(1));
        match per {
            Per::Calls(calls) => row(&name, "ns", seconds.map(|s| s * 1e9 / calls as f64)),
            Per::Bytes(bytes) => row(&name, "GB/s", seconds.map(|s| bytes as f64 / 1e9 / s)),
        };
    }
    Ok(())
}

/// Nanoseconds for each of `count` steps that `work` takes.
pub fn ns_each(count: usize, work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64() * 1e9 / count as f64
}
