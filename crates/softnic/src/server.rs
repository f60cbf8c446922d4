//! The adapter's thread: sleeps until a client speaks or an alarm is due.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::unistd::Pid;
use softnic_wire::{Reply, Request, frame, unframe};

use crate::Doorbells;
use crate::address::Host;
use crate::commands::pages_size;
use crate::device::{Context, Device, Owner};
use crate::events::borrow;
use crate::memory::Memory;

const LISTENER: u64 = 0;
const TIMER: u64 = 1;

struct Client {
    stream: UnixStream,
    memory: Memory,
    /// The start of a frame whose end has not arrived.
    partial: Vec<u8>,
}

struct Server {
    device: Device,
    epoll: Arc<Epoll>,
    listener: UnixListener,
    timer: TimerFd,
    timer_due: Option<Instant>,
    clients: BTreeMap<u64, Client>,
    last_client: u64,
    stopping: bool,
}

/// The running adapter, which stops when this is dropped.
pub struct Adapter {
    server: Arc<Mutex<Server>>,
    thread: Option<JoinHandle<()>>,
}

fn lock(server: &Mutex<Server>) -> MutexGuard<'_, Server> {
    server.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Adapter {
    pub fn start(device: Device, listener: UnixListener) -> io::Result<Self> {
        let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        listener.set_nonblocking(true)?;
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN, TIMER))?;
        let (clients, last_client) = (BTreeMap::new(), TIMER);
        let mut server = Server {
            device,
            epoll: epoll.clone(),
            listener,
            timer,
            timer_due: None,
            clients,
            last_client,
            stopping: false,
        };
        server.set_timer(false);
        let server = Arc::new(Mutex::new(server));
        let shared = server.clone();
        let thread = thread::Builder::new().name("softnic".into()).spawn(move || {
            // Clients would wait for ever on an adapter that had quietly died.
            if catch_unwind(AssertUnwindSafe(|| serve(&shared, &epoll))).is_err() {
                std::process::abort();
            }
        })?;
        Ok(Self { server, thread: Some(thread) })
    }

    /// Calls `action` once the device has heard what its clients have said so far.
    pub fn with<T>(&self, action: impl FnOnce(&mut Device) -> T) -> T {
        let mut server = lock(&self.server);
        for id in server.clients.keys().copied().collect::<Vec<_>>() {
            server.listen_to(id);
        }
        let result = action(&mut server.device);
        server.set_timer(true);
        result
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        let mut server = lock(&self.server);
        server.stopping = true;
        server.set_timer(true);
        drop(server);
        self.thread.take().map(JoinHandle::join);
    }
}

/// Asks for the shortest time slice, with which this thread preempts a client that is spinning
/// on its CQ as soon as there is work. Kernels before 6.12 ignore it.
fn ask_for_prompt_wakeups() {
    // SAFETY: all zeros is a valid set of attributes, and the kernel touches `size` bytes of them.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

fn serve(server: &Mutex<Server>, epoll: &Epoll) {
    ask_for_prompt_wakeups();
    let mut events = [EpollEvent::empty(); 64];
    let mut timeout = EpollTimeout::NONE;
    loop {
        let count = epoll.wait(&mut events, timeout).unwrap_or(0);
        let mut server = lock(server);
        if server.stopping {
            return;
        }
        for event in &events[..count] {
            match event.data() {
                LISTENER => server.accept(),
                TIMER => {
                    server.timer_due = None;
                    server.timer.unset().expect("the timer is valid");
                }
                id => server.listen_to(id),
            }
        }
        server.device.advance();
        server.set_timer(false);
        timeout = if server.device.is_busy() { EpollTimeout::ZERO } else { EpollTimeout::NONE };
    }
}

impl Server {
    fn set_timer(&mut self, at_once: bool) {
        let due = if at_once { Some(Instant::now()) } else { self.device.next_alarm() };
        if let Some(due) = due.filter(|&due| self.timer_due.is_none_or(|set| due < set)) {
            // A wait of zero would disarm it.
            let wait = due.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
            let wait = Expiration::OneShot(wait.into());
            self.timer.set(wait, TimerSetTimeFlags::empty()).expect("the timer is valid");
            self.timer_due = Some(due);
        }
    }

    fn accept(&mut self) {
        let accepted = self.listener.accept().and_then(|(stream, _)| {
            let memory = Memory(Pid::from_raw(getsockopt(&stream, PeerCredentials)?.pid()));
            stream.set_nonblocking(true)?;
            self.last_client += 1;
            self.epoll.add(&stream, EpollEvent::new(EpollFlags::EPOLLIN, self.last_client))?;
            self.clients.insert(self.last_client, Client { stream, memory, partial: vec![] });
            Ok(())
        });
        if let Some(error) =
            accepted.err().filter(|error| error.kind() != io::ErrorKind::WouldBlock)
        {
            eprintln!("softnic: cannot take another client: {error}; try a higher `ulimit -n`");
            // The connection stays queued, and would wake this thread at once.
            thread::sleep(Duration::from_secs(1));
        }
    }

    /// Serves what one client has sent, and frees its objects if it has gone.
    fn listen_to(&mut self, id: u64) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        if client
            .serve(id, &mut self.device)
            .is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock)
        {
            self.device.close(id);
            // Closing is not enough while a child that is being spawned shares the descriptor.
            let _ = self.epoll.delete(&client.stream);
            self.clients.remove(&id);
        }
    }
}

impl Client {
    fn serve(&mut self, id: u64, device: &mut Device) -> io::Result<()> {
        let mut buffer = [0; 8192];
        match self.stream.read(&mut buffer)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => self.partial.extend(&buffer[..count]),
        }
        let mut unread = &self.partial[..];
        while let Some(request) = unframe(&mut unread)? {
            // A client waits for each reply, so there is always room for one.
            if let Some(reply) = answer(device, id, self.memory, request) {
                self.stream.write_all(&frame(&reply))?;
            }
        }
        self.partial.drain(..self.partial.len() - unread.len());
        Ok(())
    }
}

fn answer(device: &mut Device, context: u64, memory: Memory, request: Request) -> Option<Reply> {
    let owner = device.contexts.get(&context).map(|context| context.owner);
    match request {
        Request::Open { host, pages } => {
            let opened = open(device, Owner { context, host: Host(host), memory }, pages);
            return Some(opened.unwrap_or_else(|error| {
                eprintln!(
                    "softnic: cannot reach into process {}: {error}; the launcher must be allowed to trace it",
                    memory.pid()
                );
                Reply::Failed(error.raw_os_error().unwrap_or(libc::EIO))
            }));
        }
        Request::Command { bytes, pipe } => return Some(device.command(owner?, &bytes, pipe)),
        Request::Doorbell { head, record } => device.doorbell(head, record),
        Request::Arm { cq, word } => device.arm(cq, word),
        Request::Misuse { kind, head, detail } => device.misuse(owner?, kind, head, detail),
        Request::Settle { copies } => {
            device.log.counts.blueflame_copies += copies;
            if device.options.doorbells == Doorbells::Poll {
                device.poll_doorbells();
            }
            return Some(Reply::Done);
        }
        Request::Step => {
            device.poll_doorbells();
            while device.is_busy() {
                device.advance();
            }
            return Some(Reply::Done);
        }
    }
    None
}

fn open(device: &mut Device, owner: Owner, pages: i32) -> io::Result<Reply> {
    owner.memory.check_permission()?;
    let trap = device.options.doorbells == Doorbells::Trap;
    // A store beyond the end of its file faults, so an empty file is the trap.
    let pages = (!trap).then(|| borrow(owner.memory, pages)).transpose()?;
    pages.as_ref().map(|file| file.set_len(pages_size())).transpose()?;
    let context = Context {
        owner,
        pages,
        events: None,
        channels: BTreeMap::new(),
        domains: Default::default(),
        xrc_domains: BTreeMap::new(),
    };
    device.contexts.insert(owner.context, context);
    Ok(Reply::Opened { trap })
}
