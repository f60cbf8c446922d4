//! A worker's settings.

mod environment;

use std::time::Duration;

use crate::{
    SetupError, TransportKind, TransportSet, Worker, nic,
    proto::Amount,
    verbs::{self, DeviceOptions, Retries},
};

/// Above what any adapter allows. The adapter in use may allow fewer.
const MOST_RECEIVE_BUFFERS: usize = 1 << 20;

/// The settings of a [`Worker`] that is yet to be made. The defaults suit most programs.
///
/// It starts from the `DRAINLINE_` variables of the environment, which its methods override.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) transports: Option<TransportSet>,
    pub(crate) budget: Amount,
    pub(crate) handover_limit: usize,
    pub(crate) connect_timeout: Duration,
    pub(crate) close_timeout: Duration,
    pub(crate) spin: Duration,
    pub(crate) nic: nic::Settings,
    /// The first variable that could not be used, and why.
    bad_variable: Option<(String, String)>,
}

impl Default for Builder {
    fn default() -> Self {
        Self::unconfigured().with_variables(std::env::vars_os())
    }
}

impl Builder {
    /// The defaults, whatever the environment says.
    pub(crate) fn unconfigured() -> Self {
        Self {
            transports: None,
            budget: Amount { messages: 1 << 20, bytes: 256 << 20 },
            handover_limit: 1 << 30,
            connect_timeout: Duration::from_secs(60),
            close_timeout: Duration::from_secs(10),
            spin: Duration::from_micros(100),
            nic: nic::Settings::default(),
            bad_variable: None,
        }
    }

    /// Uses these transports and no others, and fails if one of them is unavailable. A worker can always send
    /// to itself. By default it uses every transport that works.
    pub fn transports(self, transports: impl IntoIterator<Item = TransportKind>) -> Self {
        Self { transports: Some(transports.into_iter().collect()), ..self }
    }

    /// How many payload bytes of unreceived messages the worker holds before their senders are made to send only
    /// envelopes. The default is 256 MiB.
    pub fn unexpected_bytes(self, bytes: usize) -> Self {
        Self { budget: Amount { bytes: bytes as u64, ..self.budget }, ..self }
    }

    /// How many unreceived messages the worker holds before their senders are made to wait. The default is
    /// 1,048,576.
    pub fn unexpected_messages(self, messages: usize) -> Self {
        Self { budget: Amount { messages: messages as u64, ..self.budget }, ..self }
    }

    /// How many bytes a flush or close may leave in shared memory for each peer that has not taken them. The
    /// default is 1 GiB.
    pub fn handover_limit(self, bytes: usize) -> Self {
        Self { handover_limit: bytes, ..self }
    }

    /// How long a peer has to answer a handshake. The default is 60 seconds.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: timeout, ..self }
    }

    /// The deadline of a close that is given none, and of the close when the worker is dropped. The default is 10
    /// seconds.
    pub fn close_timeout(self, timeout: Duration) -> Self {
        Self { close_timeout: timeout, ..self }
    }

    /// How long a wait spins, with nothing moving, before it sleeps. The default is 100 µs, and `Duration::MAX` never
    /// sleeps.
    pub fn spin(self, time: Duration) -> Self {
        Self { spin: time, ..self }
    }

    /// Which adapter, port and GID to use, and how to mark its traffic. The default is the first active mlx5
    /// port. A field that is left at its default keeps the value it had, such as one from the environment.
    pub fn device(mut self, options: DeviceOptions) -> Self {
        self.nic.device = options.or(self.nic.device);
        self
    }

    /// How long the adapter keeps trying to reach a silent peer. By default one is dead after about 8 seconds.
    pub fn retries(mut self, retries: Retries) -> Self {
        self.nic.retries = retries;
        self
    }

    /// How long a `ud` peer that something waits on may go without answering before it counts as dead. Only its
    /// program can answer, so this must be longer than any pause in its polling. The default is 60 seconds.
    pub fn ud_timeout(mut self, timeout: Duration) -> Self {
        self.nic.ud_timeout = timeout;
        self
    }

    /// How many 8 KiB buffers the adapter receives into, for all peers together. The default is 511, or 4,095
    /// if the locked-memory limit is 1 GiB or more. A provider library is given them back in lists, so up to a
    /// sixteenth, and 31 at most, may be waiting.
    pub fn receive_buffers(mut self, buffers: usize) -> Self {
        self.nic.receive_buffers = Some(buffers);
        self
    }

    /// How many peers `dc_x` can be sending to at the same moment, from 1 to 256. The default is 8.
    pub fn dc_initiators(mut self, initiators: usize) -> Self {
        self.nic.initiators = initiators;
        self
    }

    /// How many `rc_x` connections the worker has before it reaches further peers by `dc_x`. The default is 64.
    pub fn dc_threshold(mut self, connections: usize) -> Self {
        self.nic.dc_threshold = connections;
        self
    }

    /// Makes the worker.
    pub fn build(&self) -> Result<Worker, SetupError> {
        if let Some((variable, complaint)) = self.bad_variable.clone() {
            return Err(SetupError::Environment { variable, complaint });
        }
        self.check_ranges().map_err(SetupError::Setting)?;
        Worker::with_config(self)
    }

    /// Refuses a mistake on every machine, where the adapter would refuse it only by dropping out.
    fn check_ranges(&self) -> Result<(), verbs::Error> {
        let nic = &self.nic;
        let buffers = nic.receive_buffers.unwrap_or(1);
        verbs::Error::check_range("receive_buffers", buffers, 1, MOST_RECEIVE_BUFFERS)?;
        verbs::Error::check_range("dc_initiators", nic.initiators, 1, 256)?;
        nic.device.check()?;
        nic.retries.check()
    }

    pub(crate) fn allows(&self, transport: TransportKind) -> bool {
        self.transports.is_none_or(|transports| transports.contains(transport))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_out_of_range_is_refused_whether_or_not_there_is_an_adapter() {
        let builder = Builder::unconfigured;
        for (builder, setting) in [
            (builder().dc_initiators(257), "dc_initiators is 257"),
            (builder().receive_buffers(0), "receive_buffers is 0"),
            (builder().retries(Retries { count: 8, ..Default::default() }), "retry count is 8"),
            (builder().device(DeviceOptions { service_level: 16, ..Default::default() }), "is 16"),
        ] {
            let refusal = builder.build().unwrap_err().to_string();
            assert!(refusal.contains(setting), "{refusal}");
        }
    }
}
