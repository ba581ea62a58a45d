//! Every block that Python holds, and the work that PyTorch has queued on it.
//!
//! PyTorch names a stream when it queues a copy. As its own allocator does, this marks that stream
//! only when the block is freed, so that a buffer which is copied again and again costs no events.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem, ptr,
    sync::LazyLock,
};

use parking_lot::Mutex;
use pinpool::{Error, ErrorKind, RawBlocks, Result};

pub static BLOCKS: LazyLock<RawBlocks> = LazyLock::new(RawBlocks::new);
static STATE: Mutex<State> = Mutex::new(State {
    uses: BTreeMap::new(),
    graphs: BTreeMap::new(),
    retired: Vec::new(),
    captures: 0,
});

/// The id of one of PyTorch's memory pools for graphs. Zero is none.
pub type Graph = u64;

struct State {
    /// By the address of the block.
    uses: BTreeMap<usize, Uses>,
    /// How many living graphs have each id.
    graphs: BTreeMap<Graph, usize>,
    /// Freed blocks that a graph has used, or whose stream was capturing at the free.
    retired: Vec<(usize, Uses)>,
    /// How many captures are under way.
    captures: usize,
}

#[derive(Default)]
struct Uses {
    /// Each device and handle.
    streams: BTreeSet<(usize, usize)>,
    graphs: BTreeSet<Graph>,
}

/// Notes that work on a stream, perhaps within a graph, uses the block that `address` lies in.
pub fn record(address: usize, device: usize, stream: usize, graph: Graph) -> Result<()> {
    let start = BLOCKS.find(address)?.start;
    let mut state = STATE.lock();
    let uses = state.uses.entry(start).or_default();
    uses.streams.insert((device, stream));
    uses.graphs.extend(Some(graph).filter(|&graph| graph != 0));
    Ok(())
}

/// Gives a block back once its work has ended, and returns its length.
///
/// # Safety
///
/// The caller owns the block. Every use of it has ended or was recorded, on a stream that still exists.
pub unsafe fn free(address: usize) -> Result<usize> {
    // This fails in a forked child, before any lock is taken.
    let len = BLOCKS.find(address)?.len();
    let uses = STATE.lock().uses.remove(&address).unwrap_or_default();
    let is_capturing = |&(device, stream): &(usize, usize)| {
        // SAFETY: the stream still exists. After any other error, the block is never reused.
        let noted =
            unsafe { BLOCKS.note_use(address, device, ptr::with_exposed_provenance_mut(stream)) };
        noted.is_err_and(|error| error.kind() == ErrorKind::Capturing)
    };
    if !uses.graphs.is_empty() || uses.streams.iter().any(is_capturing) {
        STATE.lock().retired.push((address, uses));
        return Ok(len);
    }
    // SAFETY: the caller owns the block, and its uses have just been noted.
    unsafe { BLOCKS.free(address) }.map(|()| len)
}

pub fn begin_capture(graph: Graph) {
    let mut state = STATE.lock();
    *state.graphs.entry(graph).or_default() += 1;
    state.captures += 1;
}

pub fn end_capture() {
    STATE.lock().captures -= 1;
}

/// A graph that was captured before the hooks were installed is not known, and is ignored.
pub fn release_graph(graph: Graph) {
    let graphs = &mut STATE.lock().graphs;
    graphs.entry(graph).and_modify(|count| *count -= 1);
    graphs.retain(|_, count| *count > 0);
}

/// Frees the retired blocks whose graphs are all gone. A graph's last replay can outlive it, on any
/// stream, so this first waits for each device that they were used on.
pub fn free_retired() -> Result<()> {
    // A forked child has nothing of its own to free, and must take no lock.
    if matches!(BLOCKS.find(0), Err(Error::Forked { .. })) {
        return Ok(());
    }
    let ended = {
        let state = &mut *STATE.lock();
        // Waiting for a device would ruin a capture.
        let is_kept = |(_, uses): &(usize, Uses)| {
            state.captures > 0 || uses.graphs.iter().any(|graph| state.graphs.contains_key(graph))
        };
        let (kept, ended): (Vec<_>, Vec<_>) =
            mem::take(&mut state.retired).into_iter().partition(is_kept);
        state.retired = kept;
        ended
    };
    let devices = BTreeSet::from_iter(
        ended.iter().flat_map(|(_, uses)| &uses.streams).map(|&(device, _)| device),
    );
    for device in devices {
        let context = BLOCKS.context(device)?;
        // On a thread of its own, since cudarc makes the context current.
        std::thread::spawn(move || context.synchronize()).join().expect("it does not panic")?;
    }
    // SAFETY: each block was freed by its owner, and all work on its devices has ended since.
    ended.into_iter().try_for_each(|(address, _)| unsafe { BLOCKS.free(address) })
}
