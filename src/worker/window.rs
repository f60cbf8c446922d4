//! The one-sided calls. Each is a plain load or store if the window is mapped and no earlier access to its peer
//! is unfinished, and otherwise joins that peer's queue.

use super::Worker;
use crate::{
    Buffer, Denial, Error, Op, OpId, Peer, RemoteWindow, Transferred, Update, Updated, WindowKey,
    Windows,
    memory::Memory,
    proto::window::Access,
    window::{Served, Span},
};

/// The longest put that [`Worker::try_put`] copies.
const LONGEST_COPY: usize = 64 << 10;

impl Worker {
    /// Opens `windows`, and those added to it later, to this worker's peers. It replaces any set served before.
    pub fn serve(&mut self, windows: &Windows) {
        self.leave_parent();
        let (worker, device) = (self.address().id(), self.engine.transport.device().cloned());
        self.engine.serve(Box::new(Served::new(windows, worker, device)));
    }

    /// The window of `peer` that `key` is for. This does not block, and a key that is no good shows at the first
    /// access.
    ///
    /// A worker's accesses to one peer take effect in the order that they were made, so they need no fence. A
    /// [flush](Self::post_flush) or [close](Self::post_close) waits until they have.
    pub fn open_window(&mut self, peer: Peer, key: &WindowKey) -> Result<RemoteWindow, Error> {
        self.leave_parent();
        let transport = self.transport_to(peer)?.map(|choice| choice.transport);
        self.engine.expect_accesses(peer);
        Ok(RemoteWindow::new(peer, key, transport))
    }

    #[inline(always)]
    fn directly<T>(
        &mut self,
        window: &RemoteWindow,
        access: impl FnOnce(Span) -> Result<T, Denial>,
    ) -> Option<Result<T, Error>> {
        self.leave_parent();
        self.engine.is_clear_for_access(window.peer()).then(|| window.directly(access))?
    }

    /// Writes `bytes` at `offset`, with no operation and no completion. If the peer denies it later, the next flush
    /// and the next close say so.
    ///
    /// Unless it is a plain store it takes a copy, and fails with [`Error::Full`] if that would be over 64 KiB or
    /// earlier accesses are still waiting. [`post_put`](Self::post_put) has neither limit.
    #[inline]
    pub fn try_put(
        &mut self,
        window: &RemoteWindow,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), Error> {
        if let Some(result) = self.put_now(window, offset, bytes) {
            return result;
        }
        let aim = window.aim(offset, bytes.len())?;
        if bytes.len() > LONGEST_COPY {
            return Err(Error::Full(window.peer()));
        }
        self.progress();
        self.engine.put_detached(aim, bytes.into())
    }

    /// Writes `bytes` at `offset` if that takes only stores. Otherwise it does nothing, and returns `None`.
    #[inline(always)]
    pub fn put_now(
        &mut self,
        window: &RemoteWindow,
        offset: u64,
        bytes: &[u8],
    ) -> Option<Result<(), Error>> {
        self.directly(
            window,
            #[inline(always)]
            |span| span.write(offset, bytes.into()),
        )
    }

    /// Fills `out` from `offset` if that takes only loads. Otherwise it does nothing, and returns `None`.
    #[inline]
    pub fn get_now(
        &mut self,
        window: &RemoteWindow,
        offset: u64,
        out: &mut [u8],
    ) -> Option<Result<(), Error>> {
        self.directly(window, |span| span.read(offset, out))
    }

    /// Updates the word at `offset` if this processor can, and returns it as it was. Otherwise it does nothing, and
    /// returns `None`.
    #[inline]
    pub fn update_now(
        &mut self,
        window: &RemoteWindow,
        offset: u64,
        update: impl Into<Update>,
    ) -> Option<Result<u64, Error>> {
        self.directly(window, |span| span.update(offset, update.into()))
    }

    /// Starts writing the contents of `buffer` at `offset`. It completes when they are in the window.
    pub fn post_put(
        &mut self,
        window: &RemoteWindow,
        offset: u64,
        buffer: impl Into<Buffer>,
    ) -> Op<Transferred> {
        let buffer = buffer.into();
        let done = self.directly(window, |span| span.write(offset, buffer.0.bytes()).map(|()| 0));
        Op::new(self.post_unless(done, window, offset, buffer.len(), Access::Put(buffer.0)))
    }

    /// Starts replacing the contents of `buffer` with as many bytes from `offset`.
    pub fn post_get(
        &mut self,
        window: &RemoteWindow,
        offset: u64,
        buffer: impl Into<Buffer>,
    ) -> Op<Transferred> {
        let mut buffer = buffer.into();
        let done = self.directly(window, |span| span.read(offset, &mut buffer).map(|()| 0));
        Op::new(self.post_unless(done, window, offset, buffer.len(), Access::Get(buffer.0)))
    }

    /// Starts an update of the word at `offset`. It is atomic with respect to every other update of that word, by
    /// whatever transport that comes.
    pub fn post_update(
        &mut self,
        window: &RemoteWindow,
        offset: u64,
        update: impl Into<Update>,
    ) -> Op<Updated> {
        let update = update.into();
        let done = self.update_now(window, offset, update);
        // The target checks the rest of the word.
        Op::new(self.post_unless(done, window, offset, 1, Access::Update(update)))
    }

    #[inline(always)]
    fn post_unless(
        &mut self,
        done: Option<Result<u64, Error>>,
        window: &RemoteWindow,
        offset: u64,
        len: usize,
        access: Access<Memory>,
    ) -> OpId {
        match (done, window.aim(offset, len)) {
            (Some(result), _) => self.engine.post_ended(access, result),
            (None, Err(error)) => self.engine.post_ended(access, Err(error)),
            (None, Ok(aim)) => self.engine.post_access(aim, access),
        }
    }
}
