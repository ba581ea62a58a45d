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
mod workers;

/// The tests of a module that compiles only for Linux. Elsewhere they are skipped, for want of this.
macro_rules! on_linux {
    ($($module:ident)::+, $file:literal, $needs:ident) => {{
        #[cfg(target_os = "linux")]
        let tests = $($module::)+tests;
        #[cfg(not(target_os = "linux"))]
        let tests = || {
            let module = [$(stringify!($module)),+].join("::");
            support::harness::absent(&module, include_str!($file), support::Needs::$needs)
        };
        tests
    }};
}

fn main() -> std::process::ExitCode {
    // Those with slow tests go last, so that a run that stops at its first failure ends soon.
    support::harness::run(&[
        copies::tests,
        ranges::tests,
        paged::tests,
        packed::tests,
        bouncing::tests,
        workers::tests,
        graphs::tests,
        foreign::tests,
        borrowed::tests,
        loader::tests,
        resizing::tests,
        checkpoints::tests,
        checkpoints::folders::tests,
        checkpoints::changes::tests,
        on_linux!(checkpoints::cold, "checkpoints/cold.rs", FileSpying),
        checkpoints::saves::tests,
        on_linux!(checkpoints::syncs, "checkpoints/syncs.rs", FileSpying),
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
        on_linux!(processes, "processes/mod.rs", Ipc),
        on_linux!(processes::exits, "processes/exits.rs", Ipc),
        on_linux!(processes::stops, "processes/stops.rs", Ipc),
        on_linux!(processes::system, "processes/system.rs", Ipc),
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
        on_linux!(processes::kills, "processes/kills.rs", Ipc),
        faults::tests,
    ])
}
