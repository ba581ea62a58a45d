//! Acting as a system that lacks a call. Each holds on this thread, and on all that it starts.

pub fn forbid_membarrier() {
    // Other systems have none to begin with.
    #[cfg(target_os = "linux")]
    forbid(libc::SYS_membarrier);
}

#[allow(dead_code, reason = "the benchmark shares this file")]
pub fn forbid_new_threads() {
    #[cfg(target_os = "linux")]
    [libc::SYS_clone3, libc::SYS_clone].into_iter().for_each(forbid);
}

#[cfg(target_os = "linux")]
pub fn forbid(call: libc::c_long) {
    use libc::*;
    let step = |code: u32, k: u32, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 1),
        step(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS as u32, 0),
        step(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call, and only narrows what this process may do.
    unsafe {
        assert_eq!(prctl(PR_SET_NO_NEW_PRIVS, 1_usize, 0_usize, 0_usize, 0_usize), 0);
        assert_eq!(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER as usize, &raw const program), 0);
    }
}
