//! Finds and opens devices, and reads their asynchronous events.

use std::cell::Cell;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use drainline_rdma_core_sys::{self as sys, Verbs};

use super::{Error, Handle, Port, check, port};

/// A registration keeps its offset within a page of this size, so that the adapter can map such pages whole.
const HUGE_PAGE: u64 = 2 << 20;

/// Which port to open, and how to mark its traffic. The default takes the first active port.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// The device's name, such as `mlx5_0`, or a name and a port, such as `mlx5_0:1`.
    pub name: Option<String>,
    /// An index in the port's GID table. By default RoCE takes the best routable version 2 entry.
    pub gid_index: Option<u8>,
    /// An index in the port's partition key table. By default it is the first of a full member.
    pub pkey_index: Option<u16>,
    /// The InfiniBand service level, or the Ethernet priority.
    pub service_level: u8,
    /// The traffic class of routed packets: on RoCE v2, the DSCP value times four.
    pub traffic_class: u8,
}

impl DeviceOptions {
    /// These options, with those of `fallback` for each field that is at its default.
    pub(crate) fn or(self, fallback: Self) -> Self {
        let pick = |own, fallback| if own == 0 { fallback } else { own };
        Self {
            name: self.name.or(fallback.name),
            gid_index: self.gid_index.or(fallback.gid_index),
            pkey_index: self.pkey_index.or(fallback.pkey_index),
            service_level: pick(self.service_level, fallback.service_level),
            traffic_class: pick(self.traffic_class, fallback.traffic_class),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        Error::check_range("the service level", self.service_level.into(), 0, 15)
    }
}

/// Every port that can carry traffic.
///
/// # Errors
/// If there is none, the reason: no library, no kernel support, no device, or what ails each port.
pub fn ports() -> Result<Vec<Port>, Error> {
    let mut found = Vec::new();
    let outcome = search(&DeviceOptions::default(), &|_| Ok(()), |port| {
        found.push(port);
        false
    });
    outcome.err().filter(|_| found.is_empty()).map_or(Ok(found), Err)
}

/// One open port of an RDMA device, with a protection domain. Clones share them.
#[derive(Clone)]
pub struct Device(Rc<Open>);

/// The fields drop in order, so the domain goes before its context.
struct Open {
    pd: Handle<sys::ibv_pd>,
    /// Where every completion queue of the device reports, once armed.
    channel: Handle<sys::ibv_comp_channel>,
    context: Context,
    port: Port,
    options: DeviceOptions,
    failed: Cell<Option<&'static str>>,
    /// The start of the addresses that no registration has had.
    unused_addresses: Cell<u64>,
}

impl Device {
    /// Opens the first active port that `options` allow.
    pub fn open(options: &DeviceOptions) -> Result<Self, Error> {
        Self::open_where(options, &|_| Ok(()))
    }

    /// As [`open`](Self::open), passing over each device for which `suits` gives a reason.
    pub(crate) fn open_where(options: &DeviceOptions, suits: &Filter) -> Result<Self, Error> {
        options.check()?;
        let (context, port) = search(options, suits, |_| true)?;
        let verbs = context.verbs;
        // SAFETY: the context is open, and outlives the domain.
        let pd = unsafe {
            Handle::new((verbs.ibv_alloc_pd)(context.handle.as_ptr()), verbs.ibv_dealloc_pd)
        }
        .map_err(|cause| Error::Refused { action: "allocate a protection domain", cause })?;
        // SAFETY: the context is open, and outlives the channel.
        let channel = unsafe {
            let channel = (verbs.ibv_create_comp_channel)(context.handle.as_ptr());
            Handle::new(channel, verbs.ibv_destroy_comp_channel)
        }
        .map_err(|cause| Error::Refused { action: "create a completion channel", cause })?;
        // SAFETY: both objects are live.
        for fd in unsafe { [(*context.handle.as_ptr()).async_fd, (*channel.as_ptr()).fd] } {
            // SAFETY: the descriptor is open for as long as its object.
            rustix::io::ioctl_fionbio(unsafe { BorrowedFd::borrow_raw(fd) }, true).map_err(
                |errno| Error::Refused { action: "make events non-blocking", cause: errno.into() },
            )?;
        }
        let (options, failed) = (options.clone(), Cell::new(None));
        Ok(Self(Rc::new(Open {
            pd,
            channel,
            context,
            port,
            options,
            failed,
            unused_addresses: Cell::new(HUGE_PAGE),
        })))
    }

    /// The port, as it was when opened.
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// Whether the device can do atomic operations.
    pub fn has_atomics(&self) -> bool {
        self.limits().atomic_cap != sys::IBV_ATOMIC_NONE
    }

    /// Reads the device's pending events, which costs a system call.
    ///
    /// # Errors
    /// Once the device, a completion queue or a receive queue has failed. No completion tells of
    /// those failures, so call this now and then while waiting.
    pub fn check_health(&self) -> Result<(), Error> {
        let mut event = sys::ibv_async_event::default();
        // SAFETY: the context is open.
        while unsafe { (self.verbs().ibv_get_async_event)(self.context(), &mut event) } == 0 {
            match event.event_type {
                sys::IBV_EVENT_DEVICE_FATAL => self.0.failed.set(Some("the RDMA device")),
                sys::IBV_EVENT_CQ_ERR => self.0.failed.set(Some("a completion queue")),
                sys::IBV_EVENT_SRQ_ERR => self.0.failed.set(Some("a shared receive queue")),
                // SAFETY: this event names a live queue pair, for the kernel drops the unread
                // events of a destroyed one, and `Qp` makes each one's context a `Cell<bool>`.
                sys::IBV_EVENT_QP_LAST_WQE_REACHED => unsafe {
                    (*(*event.element.cast::<sys::ibv_qp>()).qp_context.cast::<Cell<bool>>())
                        .set(true);
                },
                _ => {}
            }
            // SAFETY: the event was just read. Destroying its object would wait for this call.
            unsafe { (self.verbs().ibv_ack_async_event)(&mut event) };
        }
        self.0.failed.get().map_or(Ok(()), |what| Err(Error::Fatal(what)))
    }

    /// Readable once a queue that was armed has a completion, until [`clear_wakeups`](Self::clear_wakeups).
    pub fn wakeups(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live, and its descriptor open, for as long as `self`.
        unsafe { BorrowedFd::borrow_raw((*self.channel()).fd) }
    }

    /// Takes every pending wake-up, without blocking. The queues that caused them can then be armed again.
    pub fn clear_wakeups(&self) {
        let (verbs, mut cq, mut count) = (self.verbs(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: an event names a live queue, for the kernel drops the unread events of a destroyed one,
        // and `Cq` makes each one's context a `Cell<u32>`.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.channel(), &mut cq, &mut count) == 0 {
                (*count.cast::<Cell<u32>>()).update(|count| count.wrapping_add(1));
                (verbs.ibv_ack_cq_events)(cq, 1);
            }
        }
    }

    /// Sets aside addresses for the `len` bytes at `start`, and returns the first.
    pub(super) fn fresh_addresses(&self, start: usize, len: usize) -> Result<u64, Error> {
        let first = self.0.unused_addresses.get() + start as u64 % HUGE_PAGE;
        let end =
            first.checked_add(len as u64).and_then(|end| end.checked_next_multiple_of(HUGE_PAGE));
        self.0.unused_addresses.set(end.ok_or(Error::Fatal("the supply of registered addresses"))?);
        Ok(first)
    }

    pub(super) fn channel(&self) -> *mut sys::ibv_comp_channel {
        self.0.channel.as_ptr()
    }

    pub(crate) fn verbs(&self) -> &'static Verbs {
        self.0.context.verbs
    }

    pub(crate) fn context(&self) -> *mut sys::ibv_context {
        self.0.context.handle.as_ptr()
    }

    pub(crate) fn pd(&self) -> *mut sys::ibv_pd {
        self.0.pd.as_ptr()
    }

    pub(crate) fn limits(&self) -> &sys::ibv_device_attr {
        &self.0.context.limits
    }

    pub(super) fn options(&self) -> &DeviceOptions {
        &self.0.options
    }
}

/// Says why a listed device will not do.
type Filter<'a> = dyn Fn(NonNull<sys::ibv_device>) -> Result<(), String> + 'a;

struct Context {
    verbs: &'static Verbs,
    handle: Handle<sys::ibv_context>,
    limits: sys::ibv_device_attr,
}

struct DeviceList {
    verbs: &'static Verbs,
    array: NonNull<*mut sys::ibv_device>,
    len: usize,
}

impl DeviceList {
    fn new() -> Result<Self, Error> {
        let verbs = Verbs::get()?;
        let mut len = 0;
        // SAFETY: the pointer is to a live integer.
        match NonNull::new(unsafe { (verbs.ibv_get_device_list)(&mut len) }) {
            Some(array) => Ok(Self { verbs, array, len: len as usize }),
            None => Err(match io::Error::last_os_error() {
                cause if cause.raw_os_error() == Some(libc::ENOSYS) => Error::NoKernelSupport,
                cause => Error::Refused { action: "list the RDMA devices", cause },
            }),
        }
    }

    fn devices(&self) -> &[&sys::ibv_device] {
        // SAFETY: the array holds `len` pointers to devices, all of which last until it is freed.
        unsafe { std::slice::from_raw_parts(self.array.as_ptr().cast(), self.len) }
    }

    fn open(&self, device: &sys::ibv_device) -> Result<Context, Error> {
        let verbs = self.verbs;
        let device = ptr::from_ref(device).cast_mut();
        // SAFETY: the device is from this list, and an open one outlives the list.
        let handle =
            unsafe { Handle::new((verbs.ibv_open_device)(device), verbs.ibv_close_device) }
                .map_err(|cause| Error::Refused { action: "open it in /dev/infiniband", cause })?;
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the context is open.
        check("query it", unsafe { (verbs.ibv_query_device)(handle.as_ptr(), &mut limits) })?;
        Ok(Context { verbs, handle, limits })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the array came from `ibv_get_device_list`, and is freed once.
        unsafe { (self.verbs.ibv_free_device_list)(self.array.as_ptr()) };
    }
}

/// Offers each usable port to `take`, until it takes one. Otherwise gives every port's reason.
fn search(
    options: &DeviceOptions,
    suits: &Filter,
    mut take: impl FnMut(Port) -> bool,
) -> Result<(Context, Port), Error> {
    let list = DeviceList::new()?;
    if list.len == 0 {
        return Err(Error::NoDevice);
    }
    let wanted = options.name.as_deref();
    let unwanted = || format!("it is not {}, which was asked for", wanted.unwrap_or_default());
    let mut reasons = Vec::new();
    for &device in list.devices() {
        let name = port::text(&device.name);
        let opened = match wanted.and_then(|wanted| wanted.split(':').next()) {
            Some(wanted) if !wanted.eq_ignore_ascii_case(&name) => Err(unwanted()),
            _ => suits(device.into()).and_then(|()| list.open(device).map_err(|e| e.to_string())),
        };
        let Ok(context) = opened.map_err(|why| reasons.push(format!("{name}: {why}"))) else {
            continue;
        };
        for number in 1..=context.limits.phys_port_cnt {
            let label = format!("{name}:{number}");
            let port = match wanted {
                Some(wanted) if wanted.contains(':') && !wanted.eq_ignore_ascii_case(&label) => {
                    Err(unwanted())
                }
                _ => port::query(list.verbs, &context.handle, number, options),
            };
            match port {
                Ok(port) if take(port.clone()) => return Ok((context, port)),
                Ok(_) => {}
                Err(why) => reasons.push(format!("{label}: {why}")),
            }
        }
    }
    Err(Error::NoUsablePort(reasons))
}
