//! Finding other workers by name, path or port, with no side channel for their addresses.

use std::{ops::ControlFlow, time::Duration};

use super::Worker;
use crate::{
    Peer, Place, SetupError,
    directory::{self, Directory, Found},
};

impl Worker {
    /// Hands this worker's address to whoever [dials](Self::dial) `place` and has the right to, for as long as the
    /// worker lives and is polled. Callers then show up as the sources of their messages.
    ///
    /// Returns the place, with the port filled in if that was 0. A worker can listen at several places.
    ///
    /// ```
    /// # use std::{error::Error, time::Duration};
    /// use drainline::{Place, Worker};
    ///
    /// # fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    /// let timeout = Duration::from_secs(5);
    /// let mut server = Worker::new()?;
    /// let place = server.listen(&Place::tcp("127.0.0.1:0", "sesame"))?;
    ///
    /// let client = std::thread::spawn(move || {
    ///     let mut client = Worker::new()?;
    ///     let server = client.dial(&place, timeout)?;
    ///     client.send(server, 7, b"hello", timeout)?;
    ///     Ok::<_, Box<dyn Error + Send + Sync>>(client.close(server, timeout)?)
    /// });
    /// assert_eq!(server.recv(7, &mut [0; 64], timeout)?.len, 5);
    /// # client.join().unwrap()?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn listen(&mut self, place: &Place) -> Result<Place, SetupError> {
        self.leave_parent();
        let failed = |source| SetupError::Listen { place: place.to_string(), source };
        let directory = match &mut *self.directory {
            Some(directory) => directory,
            None => self.directory.insert(Box::new(Directory::new().map_err(failed)?)),
        };
        directory.listen(place).map_err(failed)
    }

    /// [Connects](Self::connect) to the worker that [listens](Self::listen) at `place`. It blocks until the other has
    /// started listening and answered, or for `timeout`, which does not cover the lookup of a host's name.
    ///
    /// This worker makes [progress](Self::progress) every few milliseconds meanwhile, so workers can dial each other
    /// at once.
    pub fn dial(&mut self, place: &Place, timeout: Duration) -> Result<Peer, SetupError> {
        self.leave_parent();
        let found = directory::look_up(place, timeout, || {
            self.catch_up();
            ControlFlow::Continue(())
        })?;
        self.connect_found(found)
    }

    /// Connects to a worker that has answered, by way of its socket if its own name is out of reach.
    pub(crate) fn connect_found(&mut self, found: Found) -> Result<Peer, SetupError> {
        let Found { address, socket } = found;
        let is_out_of_reach = !address.shares_host_with(&self.address());
        if let Some((socket, transport)) =
            socket.filter(|_| is_out_of_reach).zip(self.engine.transport.shared_memory())
        {
            transport.add_doorway(address, socket);
        }
        self.connect(&address)
    }
}
