//! Which software host this process is on. Host 0 keeps the machine's identity; every other has a
//! boot ID and a name of its own.

use std::env;
use std::ffi::{CStr, CString, c_char, c_int};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use softnic_wire::{DIRECTORY_VARIABLE, HOST_VARIABLE, LOOPBACK_VARIABLE, host_directory};

use crate::real::{fail, interpose};

pub struct Host {
    /// The fabric's directory.
    pub fabric: PathBuf,
    pub number: u8,
}

impl Host {
    fn file(&self, name: &str) -> PathBuf {
        self.fabric.join(host_directory(self.number)).join(name)
    }
}

/// This process's host, unless it was started outside a fabric.
pub fn host() -> Option<&'static Host> {
    static HOST: OnceLock<Option<Host>> = OnceLock::new();
    HOST.get_or_init(|| {
        let number = env::var(HOST_VARIABLE).ok()?.parse().ok()?;
        Some(Host { fabric: env::var_os(DIRECTORY_VARIABLE)?.into(), number })
    })
    .as_ref()
}

fn other_host() -> Option<&'static Host> {
    host().filter(|host| host.number != 0)
}

/// This host's version of a file of the machine, if it has one.
pub fn own_file(path: &CStr) -> Option<CString> {
    let own = match path.to_str().ok()? {
        "/proc/sys/kernel/random/boot_id" => other_host()?.file("boot_id"),
        // UCX reads the types of GIDs here, whatever `SYSFS_PATH` says.
        path if path.starts_with("/sys/class/infiniband/") => host()?.file(&path[1..]),
        _ => return None,
    };
    CString::new(own.into_os_string().into_vec()).ok()
}

/// Points libibverbs at this host's sysfs, so that a script moves a process by one variable.
extern "C" fn choose_sysfs() {
    if let Some(host) = host() {
        // SAFETY: a preloaded library's constructor runs before the program has threads.
        unsafe { env::set_var("SYSFS_PATH", host.file("sys")) };
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = choose_sysfs;

/// # Safety
/// `out` has room for `room` bytes.
unsafe fn write_name(host: &Host, out: *mut c_char, room: usize) -> c_int {
    let name = format!("softnic{}\0", host.number);
    if name.len() > room {
        return fail(libc::ENAMETOOLONG);
    }
    // SAFETY: the name fits, by the check above.
    unsafe { out.copy_from(name.as_ptr().cast(), name.len()) };
    0
}

interpose! {
    gethostname: fn(out: *mut c_char, room: usize) -> c_int = |real| match other_host() {
        Some(host) => write_name(host, out, room),
        None => real(out, room),
    };
    uname: fn(out: *mut libc::utsname) -> c_int = |real| match (real(out), other_host()) {
        (0, Some(host)) => write_name(host, (*out).nodename.as_mut_ptr(), (*out).nodename.len()),
        (result, _) => result,
    };
    bind: fn(fd: c_int, address: *const libc::sockaddr, length: libc::socklen_t) -> c_int = |real| {
        if address.is_null() || env::var_os(LOOPBACK_VARIABLE).is_none() {
            return real(fd, address, length);
        }
        let holds = |family, size| {
            length as usize >= size && c_int::from(address.read_unaligned().sa_family) == family
        };
        if holds(libc::AF_INET, size_of::<libc::sockaddr_in>()) {
            let mut v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
            if v4.sin_addr.s_addr == libc::INADDR_ANY {
                v4.sin_addr.s_addr = libc::INADDR_LOOPBACK.to_be();
                return real(fd, (&raw const v4).cast(), size_of_val(&v4) as _);
            }
        } else if holds(libc::AF_INET6, size_of::<libc::sockaddr_in6>()) {
            let mut v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
            if v6.sin6_addr.s6_addr == [0; 16] {
                v6.sin6_addr.s6_addr = std::net::Ipv6Addr::LOCALHOST.octets();
                return real(fd, (&raw const v6).cast(), size_of_val(&v6) as _);
            }
        }
        real(fd, address, length)
    };
}
