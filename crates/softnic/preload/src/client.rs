//! This process's open devices, each with its connection to the NIC.
//!
//! A device's descriptor is a memfd, so that mapping it gives the UAR pages. One lock guards all
//! devices; calls on other descriptors never take it, and so stay safe in signal handlers.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use softnic_wire::{Reply, Request, SOCKET, frame, unframe};

use crate::doorbell::Doorbells;
use crate::{host, trap};

type Devices = BTreeMap<RawFd, Device>;

static DEVICES: Mutex<Devices> = Mutex::new(BTreeMap::new());
/// One bit for each descriptor below the kernel's default ceiling.
static MARKS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

thread_local! {
    static HELD_OVER_FORK: Cell<Option<MutexGuard<'static, Devices>>> = const { Cell::new(None) };
}

struct Device {
    nic: UnixStream,
    /// Absent when stores to the UAR pages are not trapped.
    doorbells: Option<Doorbells>,
}

impl Device {
    fn call(&mut self, request: &Request) -> io::Result<Reply> {
        self.nic.write_all(&frame(request))?;
        let mut bytes = vec![0; 4];
        self.nic.read_exact(&mut bytes)?;
        bytes.resize(4 + u32::from_ne_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]) as usize, 0);
        self.nic.read_exact(&mut bytes[4..])?;
        match unframe(&mut &bytes[..])?.ok_or(io::ErrorKind::InvalidData)? {
            Reply::Failed(errno) => Err(io::Error::from_raw_os_error(errno)),
            reply => Ok(reply),
        }
    }

    /// Sends a message that has no answer. If the NIC is gone it is lost, like a store to a
    /// device that was unplugged.
    fn tell(&mut self, request: &Request) {
        let _ = self.nic.write_all(&frame(request));
    }

    /// Waits until the NIC has seen every doorbell, while this process's rings still exist.
    fn settle(&mut self) {
        let (copies, misuses) = self.doorbells.as_mut().map(Doorbells::finish).unwrap_or_default();
        misuses.iter().for_each(|misuse| self.tell(misuse));
        let _ = self.call(&Request::Settle { copies });
    }
}

fn devices() -> MutexGuard<'static, Devices> {
    DEVICES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn mark(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    Some((MARKS.get(usize::try_from(fd).ok()? / 64)?, 1 << (fd % 64)))
}

fn unmark(fd: RawFd) {
    if let Some((word, bit)) = mark(fd) {
        word.fetch_and(!bit, Relaxed);
    }
}

pub fn is_device(fd: RawFd) -> bool {
    mark(fd).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
}

pub fn open() -> io::Result<RawFd> {
    let host = host::host().ok_or(io::Error::from_raw_os_error(libc::ENOENT))?;
    let nic = UnixStream::connect(host.fabric.join(SOCKET))?;
    let_trace(&nic);
    // SAFETY: the name is a C string, and a new descriptor has no other owner.
    let pages = match unsafe { libc::memfd_create(c"softnic-uar".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => return Err(io::Error::last_os_error()),
        // SAFETY: as above.
        fd => unsafe { File::from_raw_fd(fd) },
    };
    let mut device = Device { nic, doorbells: None };
    let opened = device.call(&Request::Open { host: host.number, pages: pages.as_raw_fd() })?;
    if matches!(opened, Reply::Opened { trap: true }) {
        trap::install();
        device.doorbells = Some(Doorbells::new(pages.metadata()?.ino()));
    }
    static HOOKS: Once = Once::new();
    // SAFETY: the hooks are functions of this library, which is never unloaded.
    HOOKS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        libc::atexit(at_exit);
    });
    let (word, bit) = mark(pages.as_raw_fd()).ok_or(io::Error::from_raw_os_error(libc::EMFILE))?;
    devices().insert(pages.as_raw_fd(), device);
    word.fetch_or(bit, Relaxed);
    Ok(pages.into_raw_fd())
}

/// Under Yama only an ancestor may reach this process's memory, which the launcher is no longer
/// once a process in between has exited. Name it in that case alone, since a process has only one
/// such grant and may want it for its own peers.
fn let_trace(nic: &UnixStream) {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (out, mut size) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `out` points at `size` writable bytes.
    unsafe {
        libc::getsockopt(nic.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut size)
    };
    let parent = |pid: &libc::pid_t| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    if !std::iter::successors(Some(std::process::id() as _), parent).any(|pid| pid == peer.pid) {
        // SAFETY: takes no pointers. Without Yama it fails, and is not needed.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, peer.pid as libc::c_ulong, 0, 0, 0) };
    }
}

pub fn command(fd: RawFd, bytes: &[u8]) -> io::Result<()> {
    let mut devices = devices();
    let device = devices.get_mut(&fd).ok_or(io::Error::from_raw_os_error(libc::EBADF))?;
    let request = |pipe| Request::Command { bytes: bytes.to_vec(), pipe };
    match (device.call(&request(None))?, &mut device.doorbells) {
        (Reply::NeedPipe, _) => {
            let (reader, _writer) = io::pipe()?;
            device.call(&request(Some(reader.as_raw_fd())))?;
            // The NIC has put its number in the response, so it is now the caller's.
            let _ = reader.into_raw_fd();
        }
        (Reply::Created { number, queue }, Some(doorbells)) => doorbells.watch(number, queue)?,
        (Reply::Destroyed(number), Some(doorbells)) => doorbells.forget(number),
        _ => {}
    }
    Ok(())
}

pub fn close(fd: RawFd) {
    unmark(fd);
    if let Some(mut device) = devices().remove(&fd) {
        device.settle();
        // The caller may free its rings as soon as this returns, so wait for the NIC to let go.
        let _ = device.nic.shutdown(std::net::Shutdown::Write);
        let _ = device.nic.read_to_end(&mut Vec::new());
    }
}

pub fn step() {
    if let Some(device) = devices().values_mut().next() {
        let _ = device.call(&Request::Step);
    }
}

/// Carries out a store if `address` is in a UAR page. `fetch` yields the bytes stored, or nothing
/// for an instruction that is not understood. Returns whether the store was carried out.
pub fn store(address: usize, fetch: impl FnOnce() -> Option<Vec<u8>>) -> bool {
    let mut devices = devices();
    let owns = |device: &&mut Device| device.doorbells.as_ref().is_some_and(|d| d.covers(address));
    let Some(device) = devices.values_mut().find(owns) else { return false };
    let bytes = fetch();
    let requests = device.doorbells.as_mut().map(|d| d.store(address, bytes.as_deref()));
    requests.iter().flatten().for_each(|request| device.tell(request));
    bytes.is_some()
}

extern "C" fn at_exit() {
    // `exit` may come from a signal handler that interrupted a holder of the lock.
    if let Ok(mut devices) = DEVICES.try_lock() {
        devices.values_mut().for_each(Device::settle);
    }
}

extern "C" fn before_fork() {
    HELD_OVER_FORK.set(Some(devices()));
}

extern "C" fn in_parent() {
    HELD_OVER_FORK.take();
}

/// Drops the child's copy of each connection, so that the NIC notices when the parent dies.
extern "C" fn in_child() {
    if let Some(mut devices) = HELD_OVER_FORK.take() {
        std::mem::take(&mut *devices).into_keys().for_each(unmark);
    }
}
