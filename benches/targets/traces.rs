//! Replaying an allocation trace: how fast, and in how little memory.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, bail, ensure};
use pinpool::{Lease, Pool, Source};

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
    let mut live: Vec<Option<Lease<u8>>> = (0..trace.buffers).map(|_| None).collect();
    let mut result = Ok(());
    let time = ns_each(trace.buffers, || {
        result = trace.steps.iter().try_for_each(|&(buffer, bytes)| {
            match bytes {
                Some(bytes) => live[buffer] = Some(pool.lease(bytes)?),
                None => live[buffer] = None,
            }
            Ok(())
        });
    });
    result.map(|()| time)
}

pub fn run(path: &Path) -> Result<()> {
    let trace = read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let name =
        format!("trace/{}", path.file_stem().unwrap_or_default().to_string_lossy().escape_debug());
    let peak = |pool: &Pool| {
        replay(&trace, pool).map(|_| [pool.stats().peak_reserved as f64 / trace.peak_live as f64])
    };

    let pool = common::pool(Pool::builder());
    row(&format!("{name}/peak"), "x", peak(&pool)?);
    let times = (0..SAMPLES).map(|_| replay(&trace, &pool)).collect::<pinpool::Result<Vec<_>>>()?;
    row(&format!("{name}/time"), "ns", times);
    row(&format!("{name}/peak_after_repeats"), "x", peak(&pool)?);
    drop(pool);

    match common::gpu() {
        Some(gpu) => {
            _ = row(
                &format!("{name}/expandable"),
                "x",
                peak(&Pool::builder().source(Source::Expandable).build(&gpu)?)?,
            )
        }
        None => println!("# {name}/expandable skipped: it needs a GPU"),
    }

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
