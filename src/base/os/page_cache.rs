//! Bringing a file into the page cache as fast as its disk can give it.
//!
//! When several threads read pieces of one file, Linux reads ahead little and in small pages, and reaches
//! three quarters of the disk's rate. A fault in a mapping that wants huge pages reads 4 MiB at once, into
//! huge pages where the file system has them. Later loads are faster from those too.

use std::fs::File;

/// A mapping that is never read, so a file that shrinks under it does no harm.
pub(crate) struct PageCache(#[cfg(target_os = "linux")] memmap2::MmapRaw);

impl PageCache {
    #[cfg_attr(not(feature = "safetensors"), expect(dead_code))]
    pub(crate) fn of(_file: &File) -> Option<PageCache> {
        #[cfg(not(target_os = "linux"))]
        return None;
        #[cfg(target_os = "linux")]
        {
            // Linux tells what is cached only to those who may write the file. For others, this does most of it.
            _ = rustix::fs::fadvise(_file, 0, None, rustix::fs::Advice::Sequential);
            // A fault reads two huge pages, which can be 1 GiB however short the range is.
            if super::memory::has_larger_huge_pages() {
                return None;
            }
            let map = memmap2::MmapOptions::new().map_raw_read_only(_file).ok()?;
            map.advise(memmap2::Advice::HugePage).ok().map(|()| PageCache(map))
        }
    }

    /// Reads a long range from the disk, unless its end is cached. It is only a hint.
    pub(crate) fn fetch(&self, _start: u64, _len: usize) {
        #[cfg(target_os = "linux")]
        if _len >= 256 * crate::base::sizes::KIB && _start as usize + _len <= self.0.len() {
            let (page, mut is_cached) = (super::memory::page_size(), 0);
            let range = self.0.as_ptr().addr() + _start as usize
                ..self.0.as_ptr().addr() + _start as usize + _len;
            let (first, last) = (range.start / page * page, (range.end - 1) / page * page);
            // SAFETY: the first call writes one byte, for one page. The second only takes pages out of our own
            // mapping, which nothing reads, so that they do not count as the process's memory.
            unsafe {
                if libc::mincore(last as *mut _, 1, &mut is_cached) == 0 && is_cached & 1 == 0 {
                    super::memory::populate(first..range.end, false);
                    libc::madvise(first as *mut _, range.end - first, libc::MADV_DONTNEED);
                }
            }
        }
    }
}
