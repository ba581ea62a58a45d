//! What the tests share.

#[macro_use]
pub mod harness;
pub mod figures;
mod gate;
#[path = "../../../examples/common/kernel.rs"]
pub mod kernel;
mod needs;
mod seccomp;
#[path = "../../sim-cuda/path.rs"]
pub mod stand_in;
mod tasks;

#[cfg(unix)]
pub use std::os::unix::fs::symlink;
#[cfg(windows)]
pub use std::os::windows::fs::symlink_file as symlink;
use std::{io, sync::Mutex, time::Instant};
pub use std::{sync::Arc, thread, time::Duration};

pub use figures::assert_matches_walk;
pub use gate::Gate;
pub use harness::{Test, allow_leaks, child, on_stand_in, quiet_child, sim};
pub use needs::Needs;
pub use pinpool::{
    cudarc::driver::{
        CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, LaunchConfig,
        PushKernelArg, sys,
    },
    *,
};
#[cfg(target_os = "linux")]
pub use seccomp::forbid;
pub use seccomp::{forbid_membarrier, forbid_new_threads};
pub use tasks::{Wakes, block_on, poll_once};

pub const FOREVER: Duration = Duration::MAX;

/// Checks that a result is an error of this kind, and gives the error.
macro_rules! refused {
    ($result:expr, $pattern:pat) => {
        match $result {
            Err(error) => {
                assert!(matches!(error, $pattern), "the wrong error: {error:?}");
                error
            }
            Ok(_) => panic!("{} was not refused", stringify!($result)),
        }
    };
}

/// A new cudarc object for device 0, with tracking and parked errors of its own.
pub fn context() -> Arc<CudaContext> {
    // Starting a context takes a real driver 0.3 s, so one is kept.
    static KEPT: std::sync::OnceLock<Arc<CudaContext>> = std::sync::OnceLock::new();
    KEPT.get_or_init(|| pinpool::context(0).unwrap());
    pinpool::context(0).unwrap()
}

pub fn untracked_context() -> Arc<CudaContext> {
    let context = context();
    // SAFETY: the tests that use this leave all ordering to the pool, which is what they test.
    unsafe { context.disable_event_tracking() };
    context
}

/// A pool with all of its limit reserved, and a stream.
pub fn setup(limit: usize) -> (Pool, Arc<CudaStream>) {
    let context = context();
    (
        Pool::builder().limit(limit).reserve(limit).build(&context).unwrap(),
        context.new_stream().unwrap(),
    )
}

pub fn device_pool(context: &Arc<CudaContext>, limit: usize) -> DevicePool {
    DevicePool::builder().limit(limit).build(context).unwrap()
}

pub fn unpinned(limit: usize) -> Pool {
    Pool::builder().limit(limit).build_unpinned().unwrap()
}

/// An unpinned pool with all of its limit reserved.
pub fn reserved(limit: usize) -> Pool {
    Pool::builder().limit(limit).reserve(limit).build_unpinned().unwrap()
}

pub fn another(stream: &CudaStream) -> Arc<CudaStream> {
    stream.context().new_stream().unwrap()
}

/// Drawing every byte would take most of the suite's time, so they repeat. The period is a prime,
/// which no chunk, page or stride is a multiple of.
pub fn random(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.min(65_521)];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.reserve_exact(len - bytes.len());
    while bytes.len() < len {
        bytes.extend_from_within(..bytes.len().min(len - bytes.len()));
    }
    bytes
}

/// Beside the test binary, since `/tmp` is often a file system without direct reads.
pub fn file_of(bytes: &[u8]) -> tempfile::NamedTempFile {
    let folder = std::env::current_exe().unwrap().with_file_name("");
    let mut file = tempfile::NamedTempFile::new_in(folder).unwrap();
    io::Write::write_all(&mut file, bytes).unwrap();
    file
}

pub fn filled(pool: &Pool, byte: u8, len: usize) -> Lease<u8> {
    let mut lease = pool.lease(len).unwrap();
    lease.fill(byte);
    lease
}

/// Zeroed device memory of cudarc's that is ready for any stream.
pub fn zeros(stream: &Arc<CudaStream>, len: usize) -> CudaSlice<u8> {
    on_device(stream, &vec![0; len])
}

pub fn on_device<T: cudarc::driver::DeviceRepr>(
    stream: &Arc<CudaStream>,
    values: &[T],
) -> CudaSlice<T> {
    let slice = stream.clone_htod(values).unwrap();
    stream.synchronize().unwrap();
    slice
}

/// Reads device memory through cudarc alone.
pub fn read<T: cudarc::driver::DeviceRepr>(
    stream: &Arc<CudaStream>,
    src: &impl DevicePtr<T>,
) -> Vec<T> {
    let values = stream.clone_dtoh(src).unwrap();
    stream.synchronize().unwrap();
    values
}

#[track_caller]
pub fn assert_all(bytes: &[u8], expected: u8) {
    let wrong =
        (*bytes != vec![expected; bytes.len()]).then(|| bytes.iter().position(|&b| b != expected));
    assert_eq!(wrong.flatten().map(|at| (at, bytes[at])), None, "expected only {expected}");
}

#[track_caller]
pub fn assert_says(error: &impl std::fmt::Display, words: &[&str]) {
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

/// The seeds of a search: `SEARCH_ROUNDS` of them, or else `rounds`, from `SEARCH_SEED` on.
pub fn search_seeds(rounds: u64) -> impl Iterator<Item = u64> {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse().expect("a whole number"));
    let first: u64 = setting("SEARCH_SEED").unwrap_or(0);
    (0..setting("SEARCH_ROUNDS").unwrap_or(rounds)).map(move |round| first.wrapping_add(round))
}

#[track_caller]
pub fn eventually(what: &str, condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(20), "never happened: {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Runs `work` on this many threads at once, each with its number.
pub fn on_threads(count: usize, work: impl Fn(usize) + Sync) {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        // Unlike the end of the scope, joining also waits for thread-local destructors.
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

pub fn current_context() -> usize {
    let mut current = std::ptr::null_mut();
    // SAFETY: `current` outlives the call.
    unsafe { sys::cuCtxGetCurrent(&mut current) }.result().unwrap();
    current.addr()
}

pub fn begin_capture(stream: &CudaStream) {
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
}

/// Ends a capture, which must be intact.
pub fn end_capture(stream: &Arc<CudaStream>) -> cudarc::driver::CudaGraph {
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    stream.end_capture(flags).unwrap().unwrap()
}

/// Queues `to[i] = from[i] * 2 + 1`.
pub fn double_plus_one(kernel: &CudaFunction, stream: &CudaStream, from: u64, to: u64, len: usize) {
    let (len, mut launch) = (len as u32, stream.launch_builder(kernel));
    launch.arg(&from).arg(&to).arg(&len).arg(&2_f32).arg(&1_f32);
    // SAFETY: these are the kernel's parameters, and the callers pass buffers of `len` floats.
    unsafe { launch.launch(LaunchConfig::for_num_elems(len)) }.unwrap();
}

/// What the pool logs on this thread during `work`.
pub fn logs(work: impl FnOnce()) -> String {
    struct Sink(Arc<Mutex<Vec<u8>>>);
    impl io::Write for Sink {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let text = Arc::new(Mutex::new(Vec::new()));
    let sink = Arc::clone(&text);
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    tracing::subscriber::with_default(
        subscriber.with_writer(move || Sink(sink.clone())).finish(),
        work,
    );
    String::from_utf8(text.lock().unwrap().clone()).unwrap()
}
