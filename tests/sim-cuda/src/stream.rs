//! Streams, events and graphs, and the thread that plays the GPU.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc, Once,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use crate::state::{self, *};

/// Long enough that code which fails to wait is caught, and short enough for many copies.
const LATE: Duration = Duration::from_micros(200);
const RELAXED: u32 = 2;
const CAPTURE_UNSUPPORTED: u32 = 900;
const CAPTURE_INVALIDATED: u32 = 901;
const CAPTURE_ISOLATION: u32 = 905;
const CAPTURED_EVENT: u32 = 907;

/// Set when a stream passes some point.
pub(crate) type Mark = Arc<AtomicBool>;

#[derive(Clone)]
pub(crate) enum Op {
    Run(Arc<dyn Fn(&mut Sim) + Send + Sync>),
    Set(Mark),
    Await(Mark),
    AwaitValue(usize, u32),
    /// Does nothing, but keeps a user object for as long as a graph or a launch has this.
    Keep(#[expect(dead_code)] Arc<UserObject>),
}

pub(crate) struct UserObject {
    pointer: usize,
    destroy: extern "system" fn(usize),
}

impl Drop for UserObject {
    fn drop(&mut self) {
        (self.destroy)(self.pointer);
    }
}

#[derive(Default)]
struct Stream {
    device: usize,
    /// Whether it takes turns with the legacy stream.
    blocking: bool,
    capture: Option<Capture>,
}

struct Capture {
    id: u64,
    mode: u32,
    ops: Vec<Op>,
    ruined: bool,
}

#[derive(Default)]
struct Event {
    device: usize,
    mark: Option<Mark>,
    captured: bool,
}

#[derive(Default)]
pub(crate) struct Streams {
    /// By id. Ids 1 and 2 are the devices' legacy streams.
    all: BTreeMap<u64, Stream>,
    /// The work of the streams that have any.
    queues: BTreeMap<u64, VecDeque<(Instant, Op)>>,
    created: Handles<u64>,
    events: Handles<Event>,
    graphs: Handles<Vec<Op>>,
    user_objects: Handles<Arc<UserObject>>,
    captures: usize,
    last_capture_id: u64,
    /// Since any work last ran: whether a thread has blocked for some, and how often one has been
    /// told that an event is not ready.
    pub(crate) is_awaited: bool,
    pub(crate) fruitless_polls: i64,
}

/// Objects by handle. The handle freed last is the next one given out.
pub(crate) struct Handles<T> {
    slots: Vec<Option<T>>,
    free: Vec<usize>,
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Handles { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T> Handles<T> {
    const FIRST: usize = 0x1000;

    pub(crate) fn insert(&mut self, value: T) -> usize {
        let index = self.free.pop().unwrap_or(self.slots.len());
        self.slots.resize_with(self.slots.len().max(index + 1), || None);
        self.slots[index] = Some(value);
        Self::FIRST + index
    }

    pub(crate) fn get(&mut self, handle: usize) -> Result<&mut T> {
        let slot = self.slots.get_mut(handle.wrapping_sub(Self::FIRST));
        slot.and_then(Option::as_mut).ok_or(INVALID_HANDLE)
    }

    pub(crate) fn remove(&mut self, handle: usize) -> Result<T> {
        self.get(handle)?;
        self.free.push(handle - Self::FIRST);
        Ok(self.slots[handle - Self::FIRST].take().unwrap())
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }
}

impl Streams {
    pub(crate) fn objects(&self) -> usize {
        self.created.len() + self.events.len() + self.graphs.len() + self.user_objects.len()
    }

    pub(crate) fn is_idle(&self, device: usize) -> bool {
        self.queues.keys().all(|id| self.all[id].device != device)
    }

    /// Whether all queued work is behind a wait that only the host can end.
    pub(crate) fn is_stuck(&mut self) -> bool {
        let waits = |front: &mut (Instant, Op)| !matches!(front.1, Op::Run(_)) && !is_ready(front);
        self.queues.values_mut().filter_map(VecDeque::front_mut).all(waits)
    }

    pub(crate) fn device(&self, id: u64) -> usize {
        self.all[&id].device
    }

    fn add(&mut self, device: usize, blocking: bool) -> u64 {
        let id = self.all.keys().next_back().map_or(0, |&id| id).max(DEVICES as u64) + 1;
        self.all.insert(id, Stream { device, blocking, capture: None });
        id
    }

    fn capture(&mut self, id: u64) -> Option<&mut Capture> {
        self.all.get_mut(&id)?.capture.as_mut()
    }

    fn append(&mut self, id: u64, op: Op) {
        self.queues.entry(id).or_default().push_back((Instant::now() + LATE, op));
    }

    pub(crate) fn push(&mut self, id: u64, op: Op) {
        if let Some(capture) = self.capture(id) {
            return capture.ops.push(op);
        }
        let Stream { device, blocking, .. } = self.all[&id];
        let legacy = device as u64 + 1;
        let takes_turns = |other: &u64| match id == legacy {
            true => self.all[other].blocking && self.all[other].device == device,
            false => blocking && *other == legacy,
        };
        for other in self.queues.keys().copied().filter(takes_turns).collect::<Vec<_>>() {
            let mark = Mark::default();
            self.append(other, Op::Set(mark.clone()));
            self.append(id, Op::Await(mark));
        }
        self.append(id, op);
        static GPU: Once = Once::new();
        GPU.call_once(|| drop(std::thread::spawn(play_gpu)));
        CHANGED.notify_all();
    }

    fn ruin(&mut self, id: u64, code: u32) -> Result {
        self.capture(id).map_or(Ok(()), |capture| {
            capture.ruined = true;
            Err(code)
        })
    }
}

impl Sim {
    /// The id of the stream that a handle means here and now.
    pub(crate) fn stream(&mut self, handle: usize) -> Result<u64> {
        if handle > 2 {
            let id = self.streams.created.get(handle).copied();
            return id.inspect_err(|_| self.violation("a destroyed stream was used"));
        }
        let device = self.current()?;
        if handle < 2 {
            self.streams
                .all
                .entry(device as u64 + 1)
                .or_insert(Stream { device, ..Stream::default() });
            return Ok(device as u64 + 1);
        }
        Ok(THREAD.with_borrow_mut(|thread| {
            if thread.streams[device] == 0 {
                thread.streams[device] = self.streams.add(device, true);
            }
            thread.streams[device]
        }))
    }

    /// As [`Self::stream`], for queuing work, which needs the stream's context to be current.
    pub(crate) fn stream_for_work(&mut self, handle: usize) -> Result<u64> {
        let id = self.stream(handle)?;
        ensure(self.current()? == self.streams.device(id), INVALID_CONTEXT).map(|()| id)
    }

    /// Fails, and ruins every capture in global mode, unless this thread's mode is relaxed.
    pub(crate) fn unsafe_for_capture(&mut self) -> Result {
        if self.streams.captures == 0 || THREAD.with_borrow(|thread| thread.capture_mode) == RELAXED
        {
            return Ok(());
        }
        let captures = self.streams.all.values_mut().filter_map(|stream| stream.capture.as_mut());
        let ruined =
            captures.filter(|capture| capture.mode == 0).map(|capture| capture.ruined = true);
        ensure(ruined.count() == 0, CAPTURE_UNSUPPORTED)
    }

    fn event_mark(&mut self, event: usize) -> Result<Option<Mark>> {
        self.unsafe_for_capture()?;
        let event = self.streams.events.get(event)?;
        ensure(!event.captured, CAPTURED_EVENT).map(|()| event.mark.clone())
    }
}

/// Blocks a caller until queued work has made `done` true.
pub(crate) fn wait_for_gpu(sim: Locked, done: impl Fn(&Sim) -> bool) -> Locked {
    let waits = |sim: &mut Sim| {
        let waits = !done(sim);
        sim.streams.is_awaited |= waits;
        waits
    };
    CHANGED.wait_while(sim, waits).unwrap()
}

pub(crate) fn synchronize(mut sim: Locked, id: u64) -> Result {
    sim.streams.ruin(id, CAPTURE_UNSUPPORTED)?;
    let mark = Mark::default();
    sim.streams.push(id, Op::Set(mark.clone()));
    drop(wait_for_gpu(sim, |_| mark.load(SeqCst)));
    Ok(())
}

fn is_ready((due, op): &mut (Instant, Op)) -> bool {
    match op {
        Op::Run(_) => *due <= Instant::now(),
        Op::Set(_) | Op::Keep(_) => true,
        Op::Await(mark) => mark.load(SeqCst),
        Op::AwaitValue(flag, value) => {
            // SAFETY: the flag is pinned memory, which its owner keeps until it is set.
            (unsafe { AtomicU32::from_ptr(*flag as _) }).load(SeqCst) >= *value
        }
    }
}

fn play_gpu() {
    loop {
        let mut sim = wait_until(state::lock(), |sim| !sim.streams.queues.is_empty());
        let mut ran = false;
        for id in sim.streams.queues.keys().rev().copied().collect::<Vec<_>>() {
            while let Some((_, op)) =
                sim.streams.queues.get_mut(&id).unwrap().pop_front_if(is_ready)
            {
                match op {
                    Op::Run(work) => work(&mut sim),
                    Op::Set(mark) => mark.store(true, SeqCst),
                    _ => {}
                }
                ran = true;
            }
        }
        sim.streams.queues.retain(|_, queue| !queue.is_empty());
        if ran {
            (sim.streams.is_awaited, sim.streams.fruitless_polls) = (false, 0);
        }
        drop(sim);
        if ran { CHANGED.notify_all() } else { std::thread::sleep(LATE / 4) }
    }
}

export! {
    fn cuStreamCreate(sim, out: Out<usize>, flags: u32) {
        let device = sim.current()?;
        let id = sim.streams.add(device, flags & 1 == 0);
        put(out, sim.streams.created.insert(id))
    }
    fn cuStreamDestroy_v2(sim, stream: usize) { sim.streams.created.remove(stream).map(drop) }
    fn cuStreamGetId(sim, stream: usize, out: Out<u64>) {
        let id = sim.stream(stream)?;
        sim.streams.ruin(id, CAPTURE_UNSUPPORTED)?;
        put(out, id)
    }
    fn cuStreamGetCtx(sim, stream: usize, out: Out<usize>) {
        let id = sim.stream(stream)?;
        put(out, crate::context::FIRST_CONTEXT + sim.streams.device(id))
    }
    fn cuStreamQuery(sim, stream: usize) {
        let id = sim.stream(stream)?;
        sim.streams.ruin(id, CAPTURE_UNSUPPORTED)?;
        ensure(!sim.streams.queues.contains_key(&id), NOT_READY)
    }
    fn cuStreamSynchronize(sim, stream: usize) {
        let id = sim.stream(stream)?;
        sim.unsafe_for_capture()?;
        synchronize(sim, id)
    }
    fn cuStreamWaitEvent(sim, stream: usize, event: usize, flags: u32) {
        let id = sim.stream_for_work(stream)?;
        let Event { ref mark, captured, .. } = *sim.streams.events.get(event)?;
        let Some(mark) = mark.clone() else { return Ok(()) };
        if !captured {
            sim.streams.ruin(id, CAPTURE_ISOLATION)?;
            sim.streams.push(id, Op::Await(mark));
        }
        Ok(())
    }
    fn cuStreamWaitValue32_v2(sim, stream: usize, flag: usize, value: u32, flags: u32) {
        let id = sim.stream_for_work(stream)?;
        ensure(sim.memory.find(flag).is_some(), INVALID_VALUE)?;
        sim.streams.push(id, Op::AwaitValue(flag, value));
        Ok(())
    }

    fn cuEventCreate(sim, out: Out<usize>, flags: u32) {
        let device = sim.current()?;
        put(out, sim.streams.events.insert(Event { device, ..Event::default() }))
    }
    fn cuEventDestroy_v2(sim, event: usize) { sim.streams.events.remove(event).map(drop) }
    fn cuEventRecord(sim, event: usize, stream: usize) {
        let (id, mark) = (sim.stream_for_work(stream)?, Mark::default());
        let (device, captured) = (sim.streams.device(id), sim.streams.capture(id).is_some());
        let event = sim.streams.events.get(event)?;
        ensure(event.device == device, INVALID_HANDLE)?;
        (event.mark, event.captured) = (Some(mark.clone()), captured);
        sim.streams.push(id, Op::Set(mark));
        Ok(())
    }
    fn cuEventQuery(sim, event: usize) {
        let ready = sim.event_mark(event)?.is_none_or(|mark| mark.load(SeqCst));
        sim.streams.fruitless_polls += i64::from(!ready);
        ensure(ready, NOT_READY)
    }
    fn cuEventSynchronize(sim, event: usize) {
        let mark = sim.event_mark(event)?;
        drop(wait_for_gpu(sim, |_| mark.as_ref().is_none_or(|mark| mark.load(SeqCst))));
        Ok(())
    }

    fn cuStreamIsCapturing(sim, stream: usize, out: Out<u32>) {
        let id = sim.stream(stream)?;
        put(out, sim.streams.capture(id).map_or(0, |capture| 1 + u32::from(capture.ruined)))
    }
    fn cuStreamGetCaptureInfo(sim, stream: usize, status: Out<u32>, capture_id: Out<u64>) {
        let id = sim.stream(stream)?;
        let Some(capture) = sim.streams.capture(id) else { return put(status, 0) };
        put(status, 1 + u32::from(capture.ruined)).and(put(capture_id, capture.id))
    }
    // Until its capture ends, a graph goes by its stream's id.
    fn cuStreamGetCaptureInfo_v2(
        sim, stream: usize, status: Out<u32>, capture_id: Out<u64>, graph: Out<u64>, nodes: usize, count: usize
    ) {
        let id = sim.stream(stream)?;
        let Some(capture) = sim.streams.capture(id) else { return put(status, 0) };
        put(status, 1 + u32::from(capture.ruined)).and(put(capture_id, capture.id)).and(put(graph, id))
    }
    fn cuUserObjectCreate(
        sim, out: Out<usize>, pointer: usize, destroy: extern "system" fn(usize), references: u32, flags: u32
    ) {
        ensure(references == 1 && flags == 1, INVALID_VALUE)?;
        put(out, sim.streams.user_objects.insert(Arc::new(UserObject { pointer, destroy })))
    }
    fn cuUserObjectRelease(sim, object: usize, references: u32) { sim.streams.user_objects.remove(object).map(drop) }
    fn cuGraphRetainUserObject(sim, graph: u64, object: usize, references: u32, flags: u32) {
        let object = Arc::clone(sim.streams.user_objects.get(object)?);
        sim.streams.capture(graph).ok_or(INVALID_VALUE)?.ops.push(Op::Keep(object));
        Ok(())
    }
    fn cuStreamBeginCapture_v2(sim, stream: usize, mode: u32) {
        ensure(stream >= 2, CAPTURE_UNSUPPORTED)?;
        let id = sim.stream_for_work(stream)?;
        sim.streams.last_capture_id += 1;
        sim.streams.all.get_mut(&id).unwrap().capture = Some(Capture { id: sim.streams.last_capture_id, mode, ops: Vec::new(), ruined: false });
        sim.streams.captures += 1;
        Ok(())
    }
    fn cuStreamEndCapture(sim, stream: usize, out: Out<usize>) {
        let id = sim.stream_for_work(stream)?;
        let capture = sim.streams.all.get_mut(&id).unwrap().capture.take().ok_or(INVALID_VALUE)?;
        sim.streams.captures -= 1;
        ensure(!capture.ruined, CAPTURE_INVALIDATED)?;
        put(out, sim.streams.graphs.insert(capture.ops))
    }
    fn cuGraphInstantiateWithFlags(sim, out: Out<usize>, graph: usize, flags: u64) {
        let ops = sim.streams.graphs.get(graph)?.clone();
        put(out, sim.streams.graphs.insert(ops))
    }
    fn cuGraphLaunch(sim, graph: usize, stream: usize) {
        let id = sim.stream_for_work(stream)?;
        let mut ops = sim.streams.graphs.get(graph)?.clone();
        ops.sort_by_key(|op| matches!(op, Op::Keep(_)));
        ops.into_iter().for_each(|op| sim.streams.push(id, op));
        Ok(())
    }
    fn cuGraphDestroy(sim, graph: usize) { sim.streams.graphs.remove(graph).map(drop) }
    fn cuGraphExecDestroy(sim, graph: usize) { sim.streams.graphs.remove(graph).map(drop) }
}
