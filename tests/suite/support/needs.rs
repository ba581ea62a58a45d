//! What a test needs in order to run, and whether this machine has it.

use super::on_stand_in;

#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub enum Needs {
    Nothing,
    /// Either driver.
    Driver,
    /// Injected faults, counted calls, or a second device.
    StandIn,
    /// A library that the stand-in lacks.
    Gpu,
    Fork,
    /// qemu ends a forked child of a threaded process that starts a thread.
    ThreadsAfterFork,
    /// The right to make symbolic links.
    Links,
    /// Named pipes and devices among the files.
    SpecialFiles,
    /// Limits on the length and the number of a process's files.
    FileLimits,
    /// A limit on a process's addresses.
    AddressLimit,
    /// Linux's lists of a process's threads, mappings and descriptors.
    Proc,
    /// Linux's calls that show what is cached, and its C library, which lets a test watch each sync.
    FileSpying,
    /// Filters with which a test takes a system call away.
    Seccomp,
    /// `pinpool::ipc`, which passes Linux's sealed memory files.
    Ipc,
    /// The right to become another user.
    Root,
    /// A kernel that puts shared memory on huge pages when asked.
    Collapse,
    /// A kernel that remembers how a process ended once it has been reaped.
    ExitStatus,
    /// A kernel that lists each mapping's flags.
    MappingFlags,
    /// Windows' own rules for open files, or its driver's.
    Windows,
    /// A build with AddressSanitizer.
    Asan,
    /// It is no test, but a whole process that a test starts with [`child`](super::child).
    Child,
}

impl Needs {
    /// What a skipped test says.
    pub fn if_unmet(self, has_driver: bool) -> Option<&'static str> {
        // An emulator answers some calls itself, and keeps them from the kernel.
        let is_linux = cfg!(target_os = "linux");
        let reaches_linux = is_linux && std::env::var_os("SUITE_EMULATOR").is_none();
        let (is_met, lack) = match self {
            Needs::Nothing | Needs::Child => return None,
            Needs::Driver => (has_driver, "no driver"),
            Needs::StandIn => (on_stand_in(), "stand-in only"),
            Needs::Gpu => (has_driver && !on_stand_in(), "GPU only"),
            Needs::Fork => (cfg!(unix), "no fork"),
            Needs::ThreadsAfterFork => (reaches_linux, "no threads in a forked child"),
            Needs::Links => (can_link(), "no symbolic links"),
            Needs::SpecialFiles => (is_linux, "no named pipes"),
            Needs::FileLimits => (cfg!(unix), "no setrlimit"),
            Needs::AddressLimit => (reaches_linux, "no RLIMIT_AS"),
            Needs::Proc => (is_linux, "no /proc"),
            Needs::FileSpying => (is_linux, "no mincore or fsync hook"),
            Needs::Seccomp => (reaches_linux, "no seccomp"),
            Needs::Ipc => (is_linux, "no memfd"),
            Needs::Root => (is_root(), "root only"),
            Needs::Collapse => (reaches_linux && can_collapse(), "no MADV_COLLAPSE"),
            Needs::ExitStatus => (reaches_linux && is_linux_from([6, 15]), "no PIDFD_GET_INFO"),
            Needs::MappingFlags => (reaches_linux && lists_mapping_flags(), "no flags of mappings"),
            Needs::Windows => (cfg!(windows), "Windows only"),
            Needs::Asan => (cfg!(asan), "ASan only"),
        };
        (!is_met).then_some(lack)
    }
}

/// Windows keeps that to developers, and Wine only pretends to make one.
fn can_link() -> bool {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("link");
    super::symlink("target", &link).is_ok() && link.is_symlink()
}

fn is_root() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().any(|line| line.starts_with("Uid:\t0\t0"))
}

fn is_linux_from(version: [u32; 2]) -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    release.split(['.', '-']).map_while(|part| part.parse::<u32>().ok()).ge(version)
}

fn can_collapse() -> bool {
    let policy = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
    is_linux_from([6, 1]) && policy.is_ok_and(|policy| !policy.contains("[deny]"))
}

/// Linux leaves its `[vvar]` page out of dumps, so some mapping always has the flag.
fn lists_mapping_flags() -> bool {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap_or_default();
    maps.lines().any(|line| line.starts_with("VmFlags:") && line.contains(" dd"))
}
