//! Placing memory on a NUMA node.

use std::{io, ops::Range};

/// The node of a PCI device, by an id such as `0000:3b:00.0`.
pub(crate) fn node_of_pci_device(id: &str) -> Option<u32> {
    let path = format!("/sys/bus/pci/devices/{}/numa_node", id.to_lowercase());
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Has the untouched pages of `range` come from `node` for as long as it has any.
#[cfg(target_os = "linux")]
pub(crate) fn prefer(range: Range<usize>, node: u32) -> io::Result<()> {
    const MPOL_PREFERRED: usize = 1;
    /// The most nodes that a kernel can be built for.
    const NODES: usize = 1024;
    let mut mask = [0_u64; NODES / 64];
    *mask.get_mut(node as usize / 64).ok_or(io::ErrorKind::InvalidInput)? = 1 << (node % 64);
    let (start, len, mask) = (range.start, range.len(), mask.as_ptr());
    // SAFETY: the kernel reads one bit fewer than it is told, so exactly the mask, and the policy
    // changes where pages come from but no byte of them.
    match unsafe { libc::syscall(libc::SYS_mbind, start, len, MPOL_PREFERRED, mask, NODES + 1, 0) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn prefer(_: Range<usize>, _: u32) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
