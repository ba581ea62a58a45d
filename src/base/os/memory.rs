//! Ordinary memory: how much there is, mapping it, and filling it.

#[cfg(target_os = "linux")]
use std::{fs::File, os::fd::AsRawFd};
use std::{io, ops::Range, sync::LazyLock};

use memmap2::MmapMut;
use sysinfo::{CGroupLimits, MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::base::{
    error::{Error, Result},
    sizes::MIB,
};

/// The size of a huge page where ordinary ones are 4 KiB. It is a whole number of ordinary pages everywhere.
pub(crate) const HUGE_PAGE: usize = 2 * MIB;

/// The memory that this process may use: the machine's, or its container's if that is less.
pub(crate) fn usable() -> Result<usize> {
    static USABLE: LazyLock<Option<u64>> = LazyLock::new(|| {
        let (system, groups) = survey()?;
        let limits = groups.iter().map(|group| group.total_memory);
        #[cfg(windows)]
        let limits = limits.chain(super::windows::job_limit());
        limits.chain([system.total_memory()]).filter(|&bytes| bytes > 0).min()
    });
    let unknown = || Error::config("limit", "the machine's memory is unknown; give it in bytes");
    USABLE.map(|bytes| bytes as usize).ok_or_else(unknown)
}

/// How much more this process could take now, if the page cache gave way. It is for the Python package.
///
/// A container's figures do not tell shared memory from that cache, so `shared` is what the caller has of it.
#[doc(hidden)]
pub fn available_memory(shared: usize) -> Option<usize> {
    let (system, groups) = survey()?;
    let left =
        groups.iter().map(|group| group.total_memory.saturating_sub(group.rss + shared as u64));
    #[cfg(windows)]
    let left = left.chain(super::windows::commit_left());
    left.chain([system.available_memory()]).min().map(|bytes| bytes as usize)
}

/// The memory of the machine, and of the containers that this process is in.
fn survey() -> Option<(System, Vec<CGroupLimits>)> {
    let mut system = System::new().ok()?;
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let pid = sysinfo::Pid::from_u32(std::process::id());
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
    let groups = [system.cgroup_limits(), system.process(pid).and_then(|p| p.cgroup_limits())];
    Some((system, groups.into_iter().flatten().collect()))
}

/// Zeroed memory from the kernel, unmapped on drop.
pub(crate) struct Mapping {
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    map: MmapMut,
    pub(crate) addr: usize,
}

impl Mapping {
    pub(crate) fn new(len: usize, align: usize) -> io::Result<Mapping> {
        Ok(Mapping::aligned(MmapMut::map_anon(len + align)?, align))
    }

    fn aligned(mut map: MmapMut, align: usize) -> Mapping {
        Mapping { addr: map.as_mut_ptr().expose_provenance().next_multiple_of(align), map }
    }

    /// Memory that a forked child shares with its parent, so that a fork copies none of it.
    #[cfg(target_os = "linux")]
    pub(crate) fn shared(len: usize) -> io::Result<Mapping> {
        // SAFETY: the file has no name and is closed at once, so only this mapping can change it.
        unsafe { Mapping::of(&memory_file(len)?) }
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn shared(len: usize) -> io::Result<Mapping> {
        Mapping::new(len, HUGE_PAGE)
    }

    /// The whole of a [`memory_file`]. It starts on a huge page, which the kernel would not arrange by itself.
    /// It is left out of core dumps, in forked children too, since a dump would fill every hole of the file.
    ///
    /// # Safety
    ///
    /// Others who have the file write only bytes that this process is not using at the time.
    #[cfg(target_os = "linux")]
    pub(crate) unsafe fn of(file: &File) -> io::Result<Mapping> {
        let len = file.metadata()?.len() as usize;
        // `room` reserves the addresses. It maps the file too, because the file can be far longer
        // than the machine's memory, and the kernel could refuse an anonymous mapping of that
        // length.
        // SAFETY: no slice of `room` is ever made.
        let room = unsafe { memmap2::MmapOptions::new().len(len + HUGE_PAGE).map_mut(file) }?;
        let room = Mapping::aligned(room, HUGE_PAGE);
        let start = std::ptr::with_exposed_provenance_mut(room.addr);
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: this replaces only part of `room`, which nothing has used and whose drop unmaps it all.
        // The file cannot shrink, and the caller has agreed with its other users who writes what.
        if unsafe { libc::mmap(start, len, access, flags, file.as_raw_fd(), 0) } == libc::MAP_FAILED
        {
            return Err(io::Error::last_os_error());
        }
        // Touching one byte makes the whole of a huge page, and a larger one would reach past the chunk.
        let _ = room.map.advise(match has_larger_huge_pages() {
            true => memmap2::Advice::NoHugePage,
            false => memmap2::Advice::HugePage,
        });
        let _ = room.map.advise(memmap2::Advice::DontDump);
        Ok(room)
    }

    /// Asks for huge pages, and keeps the memory out of forked children, which would otherwise
    /// have to copy every pinned page, and out of core dumps, which would have to hold them all.
    pub(crate) fn prepare_for_pinning(&self) {
        #[cfg(target_os = "linux")]
        let _ = self.map.advise(memmap2::Advice::DontDump);
        #[cfg(target_os = "linux")]
        for advice in [memmap2::Advice::HugePage, memmap2::Advice::DontFork] {
            if let Err(error) = self.map.advise(advice) {
                tracing::info!(?advice, %error, "the kernel declined; pinning will be slower");
            }
        }
    }
}

/// A file in memory with no name, whose length no one can change. It takes memory only where it is
/// touched, and the size of `/dev/shm` does not bound it.
#[cfg(target_os = "linux")]
pub(crate) fn memory_file(len: usize) -> io::Result<File> {
    use rustix::fs::{self, MemfdFlags, Mode, SealFlags};
    // The kernel would answer with SIGXFSZ, which ends the process.
    let longest = longest_file();
    if len > longest {
        let problem = format!(
            "it takes a memory file of {len} bytes, and this process may make none longer than \
             {longest}; raise `ulimit -f`, or lower `limit`"
        );
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, problem));
    }
    let file = fs::memfd_create("pinpool", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file.into())
}

/// The limit of `ulimit -f` in bytes, which holds for files in memory too.
#[cfg(target_os = "linux")]
pub(crate) fn longest_file() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    limit.and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX)
}

/// Gives part of a [`memory_file`] back to the system, in every process that maps it. It then reads as zeros.
#[cfg(target_os = "linux")]
pub(crate) fn punch_hole(file: &File, range: Range<usize>) -> io::Result<()> {
    use rustix::fs::{FallocateFlags, fallocate};
    let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(fallocate(file, hole, range.start as u64, range.len() as u64)?)
}

/// The size of the system's ordinary pages, which on Arm can be 4, 16 or 64 KiB.
pub(crate) fn page_size() -> usize {
    #[cfg(unix)]
    // SAFETY: the call has no preconditions, and every system knows this value.
    return unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize };
    #[cfg(windows)]
    return 4 * crate::base::sizes::KIB;
}

/// Whether the system's huge pages are larger than [`HUGE_PAGE`]. One takes the place of a page of 8-byte
/// entries in the page table, so it is 32 MiB where pages are 16 KiB, and 512 MiB where they are 64 KiB.
#[cfg(target_os = "linux")]
pub(super) fn has_larger_huge_pages() -> bool {
    page_size() / 8 * page_size() > HUGE_PAGE
}

/// Takes the page faults of `range` in one call, which is faster than one at a time. It is only a hint,
/// which kernels before 5.14 ignore, and it says whether it was taken.
pub(crate) fn populate(_range: Range<usize>, _for_writing: bool) -> bool {
    #[cfg(not(target_os = "linux"))]
    return false;
    #[cfg(target_os = "linux")]
    {
        let advice =
            if _for_writing { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
        let start = _range.start & !(page_size() - 1);
        // SAFETY: this advice changes no byte and no mapping, and a bad range is only an error.
        unsafe { libc::madvise(start as *mut _, _range.end - start, advice) == 0 }
    }
}

/// Asks that the huge pages which lie wholly in `range` be made as such, if it is long. It is only a hint.
///
/// The advice splits a mapping in three for as long as the memory lives, and Linux allows a process 65,530
/// mappings. Ranges this long add a quarter of that even if they fill the machine, and shorter ones gain
/// nothing: downloads of 4 MiB run at the same rate either way.
pub(crate) fn prefer_huge_pages(_range: Range<usize>) {
    #[cfg(target_os = "linux")]
    if usable().is_ok_and(|all| _range.len() >= (all / 8192).max(16 * MIB)) {
        let start = _range.start.next_multiple_of(HUGE_PAGE);
        let len = _range.end.saturating_sub(start) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: this advice changes no byte and no address, and a bad range is only an error.
        unsafe { libc::madvise(start as *mut _, len, libc::MADV_HUGEPAGE) };
    }
}

/// Puts `range` of a shared mapping on huge pages, which few systems do for shared memory unless
/// they are asked this way. It is only a hint, which kernels before 6.1 ignore.
pub(crate) fn collapse(_range: Range<usize>) {
    #[cfg(target_os = "linux")]
    if !has_larger_huge_pages() {
        // The libc crate has this number only for glibc.
        const MADV_COLLAPSE: i32 = 25;
        // The kernel skips a huge page of which no part has been touched.
        _range.clone().step_by(HUGE_PAGE).for_each(|page| _ = populate(page..page + 1, true));
        // SAFETY: this advice changes no byte and no address, and a bad range is only an error.
        unsafe { libc::madvise(_range.start as *mut _, _range.len(), MADV_COLLAPSE) };
    }
}

/// Sets every byte of `range`.
///
/// # Safety
///
/// The range is writable memory that nothing else is using.
pub(crate) unsafe fn fill(range: Range<usize>, byte: u8) {
    let start = std::ptr::with_exposed_provenance_mut::<u8>(range.start);
    // SAFETY: the range is writable memory that nothing else uses meanwhile.
    unsafe { start.write_bytes(byte, range.len()) }
}

/// Whether any of `range` lies in a read-only private mapping of a file.
pub(crate) fn is_private_file_mapping(range: &Range<usize>) -> bool {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let matches = |line: &str| {
        let mut fields = line.split_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        let (mode, inode) = (fields.next()?, fields.nth(2)?);
        let overlaps = start? < range.end && range.start < end?;
        Some(overlaps && !mode.contains('w') && mode.ends_with('p') && inode != "0")
    };
    String::from_utf8_lossy(&maps).lines().any(|line| matches(line) == Some(true))
}

#[cfg(all(test, target_os = "linux", not(miri)))]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_populated_wherever_in_a_page_it_starts() {
        let mapping = Mapping::new(page_size(), page_size()).unwrap();
        let page = mapping.addr..mapping.addr + page_size();
        let is_known_to_kernel = populate(page.clone(), true);
        for start in page.clone().step_by(1000) {
            assert_eq!(populate(start..page.end, true), is_known_to_kernel, "from {start:#x}");
        }
    }
}
