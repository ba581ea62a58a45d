//! A search for wrong figures. After each step of a random program, the statistics must agree with
//! a walk of the pool, and the walk with the program's own list of what it holds.
//!
//! `SEARCH_SEED` is the first program's seed, and `SEARCH_ROUNDS` the number of programs for each
//! kind of pool.

use std::{ops::Range, panic, pin::Pin, sync::mpsc, task::Poll, time::Instant};

use fastrand::Rng;

use crate::support::{
    figures::{Figures, count_by_size, disjoint, same},
    *,
};

const STEPS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Unpinned,
    Host(Source),
    Device,
}

impl Kind {
    fn limit(self) -> usize {
        if self == Kind::Host(Source::Managed) { 4 * MIB } else { 16 * MIB }
    }

    /// The size class of a request, worked out here so as not to take the pool's word for it.
    fn block_size(self, len: usize) -> usize {
        let least_step = if self == Kind::Device { 256 } else { 64 };
        len.next_multiple_of((len.next_power_of_two() / 32).max(least_step))
    }
}

#[derive(Clone)]
enum AnyPool {
    Host(Pool),
    /// With the stream that the next leases are taken on.
    Device(DevicePool, Arc<CudaStream>),
}

enum AnyLease {
    Host(Lease<u8>),
    Device(DeviceLease<u8>, Arc<CudaStream>),
}

impl AnyPool {
    fn lease(&self, len: usize, may_grow: bool) -> Result<AnyLease> {
        match self {
            AnyPool::Host(pool) => {
                if may_grow { pool.lease(len) } else { pool.try_lease(len) }.map(AnyLease::Host)
            }
            AnyPool::Device(pool, home) => {
                let lease =
                    if may_grow { pool.lease(len, home) } else { pool.try_lease(len, home) };
                Ok(AnyLease::Device(lease?, Arc::clone(home)))
            }
        }
    }

    async fn lease_async(self, len: usize) -> Result<AnyLease> {
        Ok(match self {
            AnyPool::Host(pool) => AnyLease::Host(pool.lease_async(len).await?),
            AnyPool::Device(pool, home) => {
                AnyLease::Device(pool.lease_async(len, &home).await?, home)
            }
        })
    }

    fn trim_to(&self, target: usize) {
        match self {
            AnyPool::Host(pool) => pool.trim_to(target).unwrap(),
            AnyPool::Device(pool, _) => pool.trim_to(target).unwrap(),
        };
    }

    fn figures(&self) -> Figures {
        match self {
            AnyPool::Host(pool) => pool.into(),
            AnyPool::Device(pool, _) => pool.into(),
        }
    }
}

/// The streams that all programs of one search share.
struct Gpu {
    /// Copies go on the first, which is the one that is shut.
    streams: [Arc<CudaStream>; 3],
    source: CudaSlice<u8>,
}

/// A thread that lasts as long as a program does, and so keeps a cache.
struct Neighbour(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Neighbour {
    fn run<R: Send + 'static>(&self, work: impl FnOnce() -> R + Send + 'static) -> R {
        let (sender, result) = mpsc::channel();
        self.0.send(Box::new(move || sender.send(work()).unwrap())).unwrap();
        result.recv().unwrap()
    }
}

struct Held<T> {
    value: T,
    block: Range<usize>,
    /// The bytes that were asked for.
    len: usize,
}

struct Program<'a> {
    /// First, so that it opens before anything else is dropped.
    gate: Option<Gate>,
    kind: Kind,
    gpu: Option<&'a Gpu>,
    rng: Rng,
    pool: AnyPool,
    neighbour: Neighbour,
    /// Whether the pool is one chunk that is never trimmed, so that no waiter can cause a trade.
    is_fixed: bool,
    /// Whether a future has been queued, so that the pool's helper thread may be at work.
    has_queued: bool,
    leases: Vec<Held<AnyLease>>,
    /// Each with whether it is behind the gate.
    copies: Vec<Held<(InFlight<Lease<u8>>, bool)>>,
    /// The blocks of copies that were dropped behind the gate.
    dropped: Vec<Range<usize>>,
    futures: Vec<Pin<Box<dyn Future<Output = Result<AnyLease>>>>>,
}

fn pick<T>(rng: &mut Rng, list: &mut Vec<T>) -> Option<T> {
    (!list.is_empty()).then(|| list.swap_remove(rng.usize(..list.len())))
}

impl<'a> Program<'a> {
    fn new(kind: Kind, gpu: Option<&'a Gpu>, seed: u64, neighbour: Neighbour) -> Program<'a> {
        let (mut rng, limit) = (Rng::with_seed(seed), kind.limit());
        let reserve = [0, limit / 2, limit, limit][rng.usize(..4)];
        let (host, stream) =
            (Pool::builder().limit(limit).reserve(reserve), || &gpu.unwrap().streams[0]);
        let pool = match kind {
            Kind::Unpinned => AnyPool::Host(host.build_unpinned().unwrap()),
            Kind::Host(source) => {
                AnyPool::Host(host.source(source).build(stream().context()).unwrap())
            }
            Kind::Device => {
                let builder = DevicePool::builder().limit(limit).reserve(reserve);
                AnyPool::Device(builder.build(stream().context()).unwrap(), Arc::clone(stream()))
            }
        };
        Program {
            gate: None,
            kind,
            gpu,
            is_fixed: reserve == limit && kind != Kind::Host(Source::Expandable) && rng.bool(),
            rng,
            pool,
            neighbour,
            has_queued: false,
            leases: Vec::new(),
            copies: Vec::new(),
            dropped: Vec::new(),
            futures: Vec::new(),
        }
    }

    /// Takes a random step, and returns its name. Unpinning waits for the whole GPU, so nothing
    /// that could trim or trade is done while the gate is shut.
    fn step(&mut self, may_shut: bool) -> &'static str {
        let is_open = self.gate.is_none();
        let (name, step): (_, fn(&mut Self)) = match self.rng.usize(..100) {
            0..20 => ("use on a stream", Self::use_on_stream),
            20..30 => ("end a copy", Self::end_copy),
            30..36 if !is_open => ("open", Self::open),
            30..36 if may_shut => ("shut", Self::shut),
            36..42 if is_open || self.is_fixed => ("queue", Self::queue),
            42..46 => ("cancel", |this| drop(pick(&mut this.rng, &mut this.futures))),
            46..50 if is_open && !self.is_fixed => {
                ("trim", |this| this.pool.trim_to(this.rng.usize(..this.kind.limit())))
            }
            50..72 => ("drop", Self::drop_leases),
            _ => ("lease", Self::lease),
        };
        step(self);
        name
    }

    /// Runs `work` on this thread, on the neighbour, or on a thread that then ends.
    fn anywhere<R: Send + 'static>(&mut self, work: impl FnOnce() -> R + Send + 'static) -> R {
        match self.rng.usize(..8) {
            0..5 => work(),
            5..7 => self.neighbour.run(work),
            _ => thread::spawn(work).join().unwrap(),
        }
    }

    /// Mostly one, but at times enough to make the batches that pass between threads.
    fn count(&mut self) -> usize {
        if self.rng.usize(..5) == 0 { self.rng.usize(2..80) } else { 1 }
    }

    fn lease(&mut self) {
        let (count, may_grow) = (self.count(), self.gate.is_none() && self.rng.usize(..8) > 0);
        let most = 1 << self.rng.u32(6..=(self.kind.limit() / count).ilog2());
        // Half are powers of two, so that sizes recur and caches are hit.
        let len = if self.rng.bool() { most } else { self.rng.usize(1..most) };
        if let (AnyPool::Device(_, home), Some(gpu)) = (&mut self.pool, self.gpu) {
            *home = match self.rng.usize(..4) {
                3 if self.gate.is_none() => another(home),
                index => Arc::clone(&gpu.streams[index % 3]),
            };
        }
        let pool = self.pool.clone();
        let work = move || Vec::from_iter((0..count).map(|_| pool.lease(len, may_grow)));
        for result in self.anywhere(work) {
            match result {
                Ok(lease) => self.hold(lease),
                Err(error) => assert!(matches!(error, Error::Exhausted { .. }), "{error}"),
            }
        }
    }

    fn hold(&mut self, value: AnyLease) {
        let (start, len) = match &value {
            AnyLease::Host(lease) => (lease.as_ptr().addr(), lease.len()),
            AnyLease::Device(lease, home) => {
                (lease.read_on(home).unwrap().address() as usize, lease.len())
            }
        };
        self.leases.push(Held { value, block: start..start + self.kind.block_size(len), len });
    }

    fn drop_leases(&mut self) {
        let (count, held) = (self.count().min(self.leases.len()), self.leases.len());
        let first = self.rng.usize(..=held - count);
        let leases = Vec::from_iter(self.leases.drain(first..first + count));
        self.anywhere(|| drop(leases));
    }

    /// Starts a copy into a host lease, or writes a device lease on any stream.
    fn use_on_stream(&mut self) {
        let Some(Gpu { streams, source }) = self.gpu else { return };
        let Some(Held { value, block, len }) = pick(&mut self.rng, &mut self.leases) else {
            return;
        };
        match value {
            AnyLease::Host(lease) => {
                let copy = lease.download(&source.slice(..len), &streams[0]).unwrap();
                if self.gate.is_none() {
                    streams[0].synchronize().unwrap();
                }
                self.copies.push(Held { value: (copy, self.gate.is_some()), block, len });
            }
            AnyLease::Device(mut lease, home) => {
                drop(lease.write_on(&streams[self.rng.usize(..3)]).unwrap());
                self.leases.push(Held { value: AnyLease::Device(lease, home), block, len });
            }
        }
    }

    fn end_copy(&mut self) {
        let Some(Held { value: (copy, is_gated), block, .. }) =
            pick(&mut self.rng, &mut self.copies)
        else {
            return;
        };
        if is_gated || self.rng.bool() {
            self.dropped.extend(is_gated.then_some(block));
            self.anywhere(|| drop(copy));
        } else {
            let lease = self.anywhere(|| copy.wait().unwrap());
            self.hold(AnyLease::Host(lease));
        }
    }

    /// The future joins the queue when [`Self::check`] first polls it.
    fn queue(&mut self) {
        let most = self.kind.limit() >> self.rng.usize(..4);
        self.futures.push(Box::pin(self.pool.clone().lease_async(self.rng.usize(1..=most))));
        self.has_queued = true;
    }

    fn shut(&mut self) {
        let Some(gpu) = self.gpu else { return };
        if !self.is_fixed {
            self.futures.clear();
            // This trims nothing, but waits for a trade that the helper has begun.
            self.pool.trim_to(usize::MAX);
        }
        self.gate = Some(Gate::shut(&gpu.streams[0]));
    }

    fn open(&mut self) {
        let (Some(gate), Some(gpu)) = (self.gate.take(), self.gpu) else { return };
        gate.open();
        gpu.streams[0].synchronize().unwrap();
        self.dropped.clear();
        self.copies.iter_mut().for_each(|copy| copy.value.1 = false);
    }

    /// The helper thread grows the pool and serves futures in its own time, so where it may be at
    /// work, figures are wrong only if they stay so.
    fn check(&mut self) -> Result<(), String> {
        let started = Instant::now();
        loop {
            for mut future in std::mem::take(&mut self.futures) {
                match poll_once(&mut future) {
                    Poll::Ready(lease) => self.hold(lease.unwrap()),
                    Poll::Pending => self.futures.push(future),
                }
            }
            let figures = self.pool.figures();
            match figures.check().and_then(|()| self.compare(&figures)) {
                Err(_) if self.has_queued && started.elapsed() < Duration::from_secs(10) => {
                    thread::sleep(Duration::from_micros(200));
                }
                result => return result.map_err(|problem| format!("{problem}\n{}", figures.stats)),
            }
        }
    }

    fn compare(&self, Figures { stats, walk, .. }: &Figures) -> Result<(), String> {
        let bytes = |blocks: &[Range<usize>]| blocks.iter().map(Range::len).sum::<usize>();
        let leased = Vec::from_iter(self.leases.iter().map(|lease| lease.block.clone()));
        let copying = Vec::from_iter(self.copies.iter().map(|copy| copy.block.clone()));
        same("leased", stats.leased, bytes(&leased))?;
        same("in_flight", stats.in_flight, bytes(&copying) + bytes(&self.dropped))?;

        let asked = self.leases.iter().map(|lease| lease.len);
        let asked: usize = asked.chain(self.copies.iter().map(|copy| copy.len)).sum();
        same("rounding", stats.rounding, bytes(&leased) + bytes(&copying) - asked)?;

        let taken = [&leased[..], &copying, &self.dropped, &walk.cached].concat();
        same("the count of taken blocks by size", &walk.taken, &count_by_size(&taken))?;
        disjoint(&taken)
    }

    fn run(mut self, may_shut: bool) {
        for number in 0..STEPS {
            let name = self.step(may_shut);
            self.check().unwrap_or_else(|problem| panic!("after step {number}, {name}: {problem}"));
        }
        self.open();
        self.futures.clear();
        self.copies.clear();
        self.leases.clear();
        self.pool.trim_to(0);
        self.check().unwrap_or_else(|problem| panic!("at the end: {problem}"));
        assert_eq!(self.pool.figures().walk.reserved, 0);
    }
}

fn search(kind: Kind) {
    let gpu = (kind != Kind::Unpinned).then(|| {
        let context = context();
        let streams = [(); 3].map(|()| context.new_stream().unwrap());
        Gpu { source: zeros(&streams[0], kind.limit()), streams }
    });
    let run = |seed, may_shut| {
        let (sender, jobs) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let neighbour = thread::spawn(|| jobs.into_iter().for_each(|job| job()));
        let run = || Program::new(kind, gpu.as_ref(), seed, Neighbour(sender)).run(may_shut);
        let result = panic::catch_unwind(panic::AssertUnwindSafe(run));
        assert!(result.is_ok(), "SEARCH_SEED={seed} SEARCH_ROUNDS=1 repeats this");
        neighbour.join().unwrap();
    };
    // A real driver loads the kernel for a kind of copy at its first use, and waits for the whole
    // GPU then. So some programs run first with no gate.
    if gpu.is_some() && !on_stand_in() {
        (0..4).for_each(|seed| run(seed, false));
    }
    search_seeds(25).for_each(|seed| run(seed, true));
}

pub fn tests() -> Vec<Test> {
    let sources =
        [Source::AllocHost, Source::HugePages, Source::Shared, Source::Expandable, Source::Managed];
    let test = |kind| {
        let (name, needs) = match kind {
            Kind::Unpinned => ("Unpinned".into(), Needs::Nothing),
            Kind::Host(source) => (format!("{source:?}"), Needs::Driver),
            Kind::Device => ("Device".into(), Needs::Driver),
        };
        let name = format!("the_figures_match_a_walk_after_every_step::{name}");
        Test::new(module_path!(), &name, needs, move || search(kind))
    };
    sources.map(Kind::Host).into_iter().chain([Kind::Unpinned, Kind::Device]).map(test).collect()
}
