//! Random programs over a paged cache and graphs. A model is updated as each step is queued, and so
//! says what every read must get.

use std::mem;

use fastrand::Rng;
use pinpool::cudarc::driver::result;

use super::run::{blocking, open_all};
use crate::support::*;

const STEPS: u8 = 60;
/// With this many layers, a whole page goes by the kernel, and one layer of it by the engine.
const LAYERS: usize = 12;
const PAGES: usize = 3;
const PAGE: usize = 16;
const WHOLE: usize = LAYERS * PAGE;

enum Holder {
    Idle(Page<u8>),
    /// With the page's index, and the bytes that the lease must have at the end.
    InFlight(InFlight<Transfer<u8>>, u32, Vec<u8>),
}

type Read = Box<dyn FnOnce() -> Vec<u8>>;

struct Run<'a> {
    /// First, so that a panic opens them before anything waits.
    gates: Vec<Gate>,
    pool: &'a Pool,
    device: &'a DevicePool,
    cache: PagedCache<u8>,
    capturing: Arc<CudaStream>,
    /// For each page. They are made before any gate is shut, since the driver may wait for one.
    graphs: Vec<Vec<(Graph, HostKey<u8>)>>,
    rng: Rng,
    model: [Vec<u8>; PAGES],
    /// Each read with the bytes that it must get.
    reads: Vec<(Read, Vec<u8>)>,
}

fn address(layer: u64, page: u32) -> u64 {
    layer + u64::from(page) * PAGE as u64
}

impl Run<'_> {
    /// Does something random with a page, and returns whoever holds it then.
    fn step(&mut self, mut holder: Holder, stream: &Arc<CudaStream>, byte: u8) -> Option<Holder> {
        match (self.rng.u8(..10), holder) {
            (0, _) => return None,
            (1..4, Holder::Idle(page)) => return Some(self.transfer(page, stream, byte)),
            (1, Holder::InFlight(copy, _, expected)) => {
                let (mut pages, leases) =
                    blocking(&mut self.gates, || copy.wait().unwrap()).into_parts();
                self.reads.push((Box::new(move || leases[0].to_vec()), expected));
                return pages.pop().map(Holder::Idle);
            }
            (_, same) => holder = same,
        }
        let (cache, kind) = (self.cache.clone(), self.rng.u8(..3));
        let (page, guard) = match &mut holder {
            Holder::Idle(page) if kind == 0 => (page.index(), cache.read_on([&*page], stream)),
            Holder::Idle(page) => (page.index(), cache.write_on([page], stream)),
            Holder::InFlight(copy, index, _) => (*index, copy.write_on(stream)),
        };
        match kind {
            2 => self.exchange_by_graph(guard.unwrap(), page, stream, byte),
            _ => self.use_one_layer(guard.unwrap(), page, stream, (kind == 1).then_some(byte)),
        }
        Some(holder)
    }

    fn transfer(&mut self, page: Page<u8>, stream: &Arc<CudaStream>, byte: u8) -> Holder {
        let (index, kind) = (page.index(), self.rng.usize(..3));
        if kind > 0 {
            self.model[index as usize].fill(byte);
        }
        let call = [PagedCache::offload, PagedCache::restore, PagedCache::restore_by_layer][kind];
        let copy = call(&self.cache, vec![page], vec![filled(self.pool, byte, WHOLE)], stream);
        Holder::InFlight(copy.unwrap(), index, self.model[index as usize].clone())
    }

    /// Reads a layer of the page as a kernel would, and then perhaps sets it.
    fn use_one_layer(
        &mut self,
        guard: PageGuard<'_>,
        page: u32,
        stream: &Arc<CudaStream>,
        byte: Option<u8>,
    ) {
        let layer = self.rng.usize(..LAYERS);
        let (at, handle) = (address(guard.layer(layer).unwrap(), page), stream.cu_stream());
        let model = &mut self.model[page as usize][layer * PAGE..][..PAGE];
        // SAFETY: all the work is on the guard's stream, and stays within its page and the loan.
        let copy = unsafe {
            filled(self.pool, 0xEE, PAGE).lend(stream, |loan| {
                result::memcpy_dtod_async(loan.device, at, PAGE, handle)?;
                Ok(byte.map_or(Ok(()), |byte| result::memset_d8_async(at, byte, PAGE, handle))?)
            })
        };
        self.reads.push((Box::new(|| copy.unwrap().wait().unwrap().to_vec()), model.to_vec()));
        byte.inspect(|&byte| model.fill(byte));
    }

    /// Runs one of the page's graphs. Half of the launches are dropped, and their scratch memory is
    /// then leased and used at once.
    fn exchange_by_graph(
        &mut self,
        guard: PageGuard<'_>,
        page: u32,
        stream: &Arc<CudaStream>,
        byte: u8,
    ) {
        let Some((mut graph, host)) = self.graphs[page as usize].pop() else { return };
        graph.host_mut(host).unwrap().fill(byte);
        let run = graph.launch(stream, [guard]).unwrap();
        let old = mem::replace(&mut self.model[page as usize], vec![byte; WHOLE]);
        if self.rng.bool() {
            let read = move || run.wait().unwrap().host(host).unwrap()[WHOLE..].to_vec();
            return self.reads.push((Box::new(read), old));
        }
        drop(run);
        let next =
            self.device.upload(filled(self.pool, !byte, 2 * WHOLE), &self.capturing).unwrap();
        let copy = self.pool.download(&next, stream).unwrap();
        self.reads.push((Box::new(|| copy.wait().unwrap().to_vec()), vec![!byte; 2 * WHOLE]));
    }

    /// A graph that reads the page and then sets it, both through scratch memory.
    fn capture(&self, page: u32) -> (Graph, HostKey<u8>) {
        let mut capture = Capture::begin(&self.capturing).unwrap();
        let host = capture.host(self.pool.lease(2 * WHOLE).unwrap()).unwrap();
        let scratch = capture.lease::<u8>(self.device, 2 * WHOLE).unwrap();
        capture.upload(host, scratch).unwrap();
        let (layers, new) =
            (capture.layers(&self.cache).unwrap(), capture.view(scratch).unwrap().address());
        for (index, layer) in layers.into_iter().enumerate() {
            let (old, handle) = (new + (WHOLE + index * PAGE) as u64, self.capturing.cu_stream());
            for (to, from) in [(old, address(layer, page)), (address(layer, page), new)] {
                // SAFETY: one side is the graph's, and the other the page that its launch names.
                unsafe { result::memcpy_dtod_async(to, from, PAGE, handle) }.unwrap();
            }
        }
        capture.download(scratch, host).unwrap();
        (capture.finish().unwrap(), host)
    }
}

pub fn check(pool: &Pool, device: &DevicePool, seed: u64, with_gates: bool) {
    let objects = [context(), untracked_context()];
    let created = |object: usize| objects[object].new_stream().unwrap();
    let streams = [created(0), created(0), created(1), objects[0].per_thread_stream()];
    let layers = (0..LAYERS).map(|_| streams[0].alloc_zeros(PAGES * PAGE).unwrap()).collect();
    let mut run = Run {
        gates: Vec::new(),
        pool,
        device,
        cache: PagedCache::new(layers, PAGE, &streams[seed as usize % 4]).unwrap(),
        capturing: created(1),
        graphs: Vec::new(),
        rng: Rng::with_seed(seed),
        model: [(); PAGES].map(|()| vec![0; WHOLE]),
        reads: Vec::new(),
    };
    run.graphs =
        (0..PAGES as u32).map(|page| [page; 4].map(|page| run.capture(page)).into()).collect();
    let mut holders = [const { None }; PAGES];
    for byte in 1..=STEPS {
        let (stream, holder) = (&streams[run.rng.usize(..4)], &mut holders[run.rng.usize(..PAGES)]);
        match run.rng.u8(..8) {
            0 if with_gates => run.gates.push(Gate::shut(stream)),
            1 if !run.gates.is_empty() => {
                open_all(vec![run.gates.remove(run.rng.usize(..run.gates.len()))])
            }
            _ => {
                let fresh = || Holder::Idle(run.cache.take_pages(1).unwrap().remove(0));
                let taken = holder.take().unwrap_or_else(fresh);
                *holder = run.step(taken, stream, byte);
            }
        }
    }
    let Run { gates, reads, cache, graphs, .. } = run;
    drop((holders, cache, graphs));
    open_all(gates);
    for (read, expected) in reads {
        assert_eq!(read(), expected, "SEARCH_SEED={seed} SEARCH_ROUNDS=1 repeats this");
    }
    objects[0].synchronize().unwrap();
    assert!(!on_stand_in() || sim("violations") == 0, "seed {seed} ran work on freed memory");
}
