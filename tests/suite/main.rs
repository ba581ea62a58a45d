//! One suite for both drivers: the real one where there is a GPU, and else `tests/sim-cuda`.
//!
//! Tests shut streams and make the driver fail. So on a GPU they run one at a time, and on the stand-in
//! each has its own process. Those that the driver at hand cannot run are reported as ignored.

#[macro_use]
mod support;

#[allow(dead_code, reason = "the suite tests only how the example reads")]
#[path = "../../examples/common/records.rs"]
mod records;

mod accounting;
mod borrowed;
mod bouncing;
mod buffers;
mod checkpoints;
mod contract;
mod copies;
mod crowding;
mod device;
mod device_order;
mod environment;
mod faults;
mod files;
mod foreign;
mod futures;
mod graphs;
mod limits;
mod loader;
mod mirror;
mod model;
mod operating;
mod order;
mod order_costs;
mod packed;
mod paged;
#[cfg(target_os = "linux")]
mod processes;
mod ranges;
mod regions;
mod registered;
mod resizing;
mod reuse;
mod soak;
mod sources;
mod staging;
mod threads;
mod waiting;
#[cfg(target_os = "linux")]
mod workers;

fn main() -> std::process::ExitCode {
    // Those with slow tests go last, so that a run that stops at its first failure ends soon.
    support::harness::run(&[
        copies::tests,
        ranges::tests,
        paged::tests,
        packed::tests,
        bouncing::tests,
        #[cfg(target_os = "linux")]
        workers::tests,
        graphs::tests,
        foreign::tests,
        borrowed::tests,
        loader::tests,
        resizing::tests,
        checkpoints::tests,
        checkpoints::folders::tests,
        checkpoints::changes::tests,
        #[cfg(target_os = "linux")]
        checkpoints::cold::tests,
        #[cfg(target_os = "linux")]
        checkpoints::saves::tests,
        checkpoints::sizes::tests,
        files::tests,
        buffers::tests,
        contract::tests,
        futures::tests,
        sources::tests,
        threads::tests,
        device::tests,
        device_order::tests,
        registered::tests,
        regions::tests,
        #[cfg(target_os = "linux")]
        processes::tests,
        #[cfg(target_os = "linux")]
        processes::exits::tests,
        #[cfg(target_os = "linux")]
        processes::stops::tests,
        #[cfg(target_os = "linux")]
        processes::system::tests,
        reuse::tests,
        order::tests,
        order_costs::tests,
        operating::tests,
        limits::tests,
        waiting::tests,
        crowding::tests,
        environment::tests,
        accounting::tests,
        mirror::tests,
        model::tests,
        staging::tests,
        soak::tests,
        #[cfg(target_os = "linux")]
        processes::kills::tests,
        faults::tests,
    ])
}
