//! The calls of Windows that the standard library lacks.

use std::{
    fs::File,
    io,
    os::windows::io::{AsRawHandle, FromRawHandle},
    ptr,
};

use windows_sys::{
    Wdk::Storage::FileSystem::{FileAccessInformation, NtQueryInformationFile},
    Win32::{
        Foundation::{GENERIC_READ, INVALID_HANDLE_VALUE, RtlNtStatusToDosError},
        Storage::FileSystem::*,
        System::{
            IO::IO_STATUS_BLOCK,
            JobObjects::*,
            LibraryLoader::{GetModuleHandleW, GetProcAddress},
            SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX},
            Threading::FlushProcessWriteBuffers,
        },
    },
    core::{BOOL, s, w},
};

fn check(succeeded: BOOL) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Interrupts each core that runs a thread of this process, which makes its writes visible.
pub(super) fn flush_write_buffers() {
    // SAFETY: the call has no arguments and no preconditions.
    unsafe { FlushProcessWriteBuffers() }
}

pub(super) fn is_wine() -> bool {
    // SAFETY: both names end with a zero, every process has that library, and the result is not called.
    unsafe { GetProcAddress(GetModuleHandleW(w!("ntdll.dll")), s!("wine_get_version")) }.is_some()
}

/// The limit on memory of the job that this process is in, which is how a container sets one.
pub(super) fn job_limit() -> Option<u64> {
    let mut job = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    let (class, size) = (JobObjectExtendedLimitInformation, size_of_val(&job) as u32);
    // SAFETY: `job` has the class's type and that size. No handle means the caller's own job.
    check(unsafe {
        QueryInformationJobObject(ptr::null_mut(), class, (&raw mut job).cast(), size, &mut 0)
    })
    .ok()?;
    let limits = [
        (JOB_OBJECT_LIMIT_JOB_MEMORY, job.JobMemoryLimit),
        (JOB_OBJECT_LIMIT_PROCESS_MEMORY, job.ProcessMemoryLimit),
    ];
    let set = limits.iter().filter(|(flag, _)| job.BasicLimitInformation.LimitFlags & flag != 0);
    set.map(|&(_, bytes)| bytes as u64).min()
}

/// How much more this process can commit. Windows refuses past that, even if memory is free.
pub(super) fn commit_left() -> Option<u64> {
    let mut status =
        MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: `status` has its own length, and outlives the call.
    check(unsafe { GlobalMemoryStatusEx(&mut status) }).ok().map(|()| status.ullAvailPageFile)
}

/// What the handle may do, as bits such as `FILE_WRITE_DATA`.
pub(super) fn access(file: &File) -> io::Result<u32> {
    let (mut status, mut access) = (IO_STATUS_BLOCK::default(), 0_u32);
    let (handle, answer) = (file.as_raw_handle(), (&raw mut access).cast());
    // SAFETY: the handle is open, and this class's answer is one `u32`. It is given before the call returns.
    unsafe {
        match NtQueryInformationFile(handle, &mut status, answer, 4, FileAccessInformation) {
            0.. => Ok(access),
            failure => Err(io::Error::from_raw_os_error(RtlNtStatusToDosError(failure) as i32)),
        }
    }
}

/// Another handle of the same file, with a position of its own.
pub(super) fn reopen_to_read(file: &File) -> io::Result<File> {
    let sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    // SAFETY: the first handle is open. The second is new, so the `File` is its only owner.
    let other = unsafe {
        match ReOpenFile(file.as_raw_handle(), GENERIC_READ, sharing, 0) {
            INVALID_HANDLE_VALUE => return Err(io::Error::last_os_error()),
            handle => File::from_raw_handle(handle),
        }
    };
    // Some file systems go by the name, which may be another file's by now.
    match access(file)? & FILE_READ_DATA != 0 && number(&facts(file)?) == number(&facts(&other)?) {
        true => Ok(other),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

/// Locks one byte that no file reaches. A lock on Windows stops all other reads of the bytes that it covers.
#[cfg(feature = "safetensors")]
pub(super) fn lock_past_end(file: &File) -> io::Result<()> {
    // SAFETY: the handle is open, and the call touches none of this process's memory.
    check(unsafe { LockFile(file.as_raw_handle(), 0, 1 << 30, 1, 0) })
}

pub(super) fn facts(file: &File) -> io::Result<BY_HANDLE_FILE_INFORMATION> {
    let mut facts = Default::default();
    // SAFETY: the handle is open, and `facts` outlives the call.
    check(unsafe { GetFileInformationByHandle(file.as_raw_handle(), &mut facts) }).map(|()| facts)
}

/// The file's number on its volume.
pub(super) fn number(file: &BY_HANDLE_FILE_INFORMATION) -> u64 {
    u64::from(file.nFileIndexHigh) << 32 | u64::from(file.nFileIndexLow)
}

#[cfg(feature = "safetensors")]
pub(super) fn times(file: &File) -> io::Result<FILE_BASIC_INFO> {
    let (mut times, handle) = (FILE_BASIC_INFO::default(), file.as_raw_handle());
    let (answer, size) = ((&raw mut times).cast(), size_of::<FILE_BASIC_INFO>() as u32);
    // SAFETY: the handle is open, and the answer has the class's type and that size.
    check(unsafe { GetFileInformationByHandleEx(handle, FileBasicInfo, answer, size) })
        .map(|()| times)
}
