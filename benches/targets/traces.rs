//! Replaying an allocation trace: how fast, and in how little memory.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, bail, ensure};
use pinpool::{BareHeap, Pool, Source};

use crate::{
    common,
    report::{SAMPLES, ns_each, row},
};

struct Trace {
    /// A buffer's number, and its bytes if it is leased rather than released.
    steps: Vec<(usize, Option<usize>)>,
    buffers: usize,
    peak_live: usize,
}

/// The passes over a trace after which a pool's peak is read, since it can creep up.
const PASSES: usize = 9;

impl Trace {
    /// The same order of leases and releases, with the sizes rescaled. Unless `seed` is 0, they are
    /// also shuffled among the leases.
    fn variant(&self, scale: f64, seed: u64) -> Trace {
        let rescale = |bytes| (bytes as f64 * scale) as usize;
        let mut sizes = Vec::from_iter(self.steps.iter().filter_map(|step| step.1.map(rescale)));
        if seed != 0 {
            fastrand::Rng::with_seed(seed).shuffle(&mut sizes);
        }
        let (mut steps, mut live, mut peak_live) = (self.steps.clone(), 0, 1);
        for (buffer, bytes) in &mut steps {
            *bytes = bytes.map(|_| sizes[*buffer]);
            live = if bytes.is_some() { live + sizes[*buffer] } else { live - sizes[*buffer] };
            peak_live = peak_live.max(live);
        }
        Trace { steps, buffers: self.buffers, peak_live }
    }

    /// The most that a new pool reserves in [`PASSES`] passes, over the most that is live.
    fn peak(&self, pool: Pool) -> Result<f64> {
        (0..PASSES).try_for_each(|_| replay(self, &pool).map(drop))?;
        Ok(pool.stats().peak_reserved as f64 / self.peak_live as f64)
    }
}

fn read(path: &Path) -> Result<Trace> {
    let mut reader =
        csv::ReaderBuilder::new().trim(csv::Trim::All).flexible(true).from_path(path)?;
    let header = reader.headers()?.clone();
    let column = |name: &str| {
        let found = header.iter().position(|title| title.eq_ignore_ascii_case(name));
        found.with_context(|| {
            format!("line 1 has no column {name:?}; it should read action,id,bytes, with commas")
        })
    };
    let (action, id, bytes) = (column("action")?, column("id")?, column("bytes")?);
    let (mut trace, mut live, mut held) =
        (Trace { steps: Vec::new(), buffers: 0, peak_live: 0 }, 0_usize, HashMap::new());
    for record in reader.records() {
        let record = record?;
        let field = |index| record.get(index).unwrap_or_default();
        let (line, id) = (record.position().map_or(0, csv::Position::line), field(id));
        match field(action).to_lowercase().as_str() {
            "lease" => {
                let text = field(bytes);
                let bytes = text
                    .parse()
                    .with_context(|| format!("line {line}: {text:?} is not a number of bytes"))?;
                let fresh = held.insert(id.to_owned(), (trace.buffers, bytes)).is_none();
                ensure!(fresh, "line {line}: {id:?} is leased again before its release");
                trace.steps.push((trace.buffers, Some(bytes)));
                trace.buffers += 1;
                live = live
                    .checked_add(bytes)
                    .with_context(|| format!("line {line}: too many bytes are live"))?;
                trace.peak_live = trace.peak_live.max(live);
            }
            "release" => {
                let (buffer, bytes) = held
                    .remove(id)
                    .with_context(|| format!("line {line}: {id:?} is not leased"))?;
                trace.steps.push((buffer, None));
                live -= bytes;
            }
            _ if record.iter().all(str::is_empty) => {}
            other => bail!("line {line}: the action {other:?} is neither lease nor release"),
        }
    }
    ensure!(trace.peak_live > 0, "it leases nothing");
    Ok(trace)
}

/// One pass, and its nanoseconds for each buffer.
fn replay(trace: &Trace, pool: &Pool) -> pinpool::Result<f64> {
    replay_with(trace, |bytes| pool.lease::<u8>(bytes))
}

fn replay_with<B>(
    trace: &Trace,
    lease: impl Fn(usize) -> pinpool::Result<B>,
) -> pinpool::Result<f64> {
    let mut live: Vec<Option<B>> = (0..trace.buffers).map(|_| None).collect();
    let mut result = Ok(());
    let time = ns_each(trace.buffers, || {
        result = trace.steps.iter().try_for_each(|&(buffer, bytes)| {
            match bytes {
                Some(bytes) => live[buffer] = Some(lease(bytes)?),
                None => live[buffer] = None,
            }
            Ok(())
        });
    });
    result.map(|()| time)
}

fn open(path: &Path) -> Result<(String, Trace)> {
    let trace = read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    Ok((format!("trace/{}", stem.escape_debug()), trace))
}

/// Prints the peaks of these traces, grown from empty in chunks and in pieces.
fn peaks(name: &str, traces: &[Trace]) -> Result<()> {
    let each = |build: &dyn Fn() -> pinpool::Result<Pool>| {
        traces.iter().map(|trace| trace.peak(build()?)).collect::<Result<Vec<_>>>()
    };
    // An unpinned pool grows and carves as `AllocHost` does, and is quicker to set up.
    row(&format!("{name}/peak"), "x", each(&|| Pool::builder().build_unpinned())?);
    let Some(gpu) = common::gpu() else {
        println!("# {name}/expandable skipped: it needs a GPU");
        return Ok(());
    };
    let expandable = || Pool::builder().source(Source::Expandable).build(&gpu);
    row(&format!("{name}/expandable"), "x", each(&expandable)?);
    row(&format!("{name}/auto"), "x", each(&|| Pool::builder().source(Source::Auto).build(&gpu))?);
    Ok(())
}

/// The peaks of thirty rescaled and shuffled forms of a trace.
pub fn variants(path: &Path) -> Result<()> {
    let (name, trace) = open(path)?;
    let forms = [0.5, 0.7, 1.0, 1.4, 2.0].map(|scale| (0..6).map(move |seed| (scale, seed)));
    let variants = forms.into_iter().flatten().map(|(scale, seed)| trace.variant(scale, seed));
    peaks(&format!("{name}/variants"), &Vec::from_iter(variants))
}

pub fn run(path: &Path) -> Result<()> {
    let (name, trace) = open(path)?;
    let pool = common::pool(Pool::builder());
    let heap = BareHeap::new(pool.stats().limit);
    let both = |_| Ok((replay(&trace, &pool)?, replay_with(&trace, |bytes| Ok(heap.take(bytes)))?));
    let (times, floors): (Vec<_>, Vec<_>) = (0..=SAMPLES).map(both).collect::<Result<_>>()?;
    row(&format!("{name}/time"), "ns", times.into_iter().skip(1));
    row(&format!("{name}/bare_heap"), "ns", floors.into_iter().skip(1));
    drop(pool);
    peaks(&name, std::slice::from_ref(&trace))?;

    // The carving is the same over ordinary memory, which is quicker to set up.
    let fits = |&percent: &usize| {
        let bytes = trace.peak_live * percent / 100;
        Pool::builder()
            .limit(bytes)
            .reserve(bytes)
            .build_unpinned()
            .and_then(|pool| replay(&trace, &pool))
            .is_ok()
    };
    match (100..1000).find(fits) {
        Some(percent) => _ = row(&format!("{name}/smallest_limit"), "x", [percent as f64 / 100.0]),
        None => println!("# {name}/smallest_limit is more than 10 times the live bytes"),
    }
    Ok(())
}
