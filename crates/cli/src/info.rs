//! `drainline info`: what this machine offers, found by trying it.

use std::{
    fmt,
    io::{self, Write},
};

use anyhow::Result;
use drainline::{
    SetupError, TransportKind,
    verbs::{self, GidKind, LinkLayer, Port},
};
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use crate::{
    contestant::Native,
    figures::show_bytes,
    machine::{self, Machine},
};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let info = Info::gather(None)?;
    let text =
        if args.json { serde_json::to_string_pretty(&info)? + "\n" } else { info.to_string() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

#[derive(Serialize)]
pub struct Info {
    format: u32,
    machine: Machine,
    pub software_nic: bool,
    /// `None` is no limit.
    locked_memory_limit: Option<u64>,
    devices: Vec<Device>,
    why_no_devices: Option<String>,
    pub transports: Vec<Transport>,
}

#[derive(Serialize)]
struct Device {
    name: String,
    port: u8,
    link: &'static str,
    lid: u16,
    gid: String,
    gid_index: u8,
    mtu: u64,
    firmware: Option<String>,
    board: Option<String>,
    #[serde(skip)]
    summary: String,
}

#[derive(Serialize)]
pub struct Transport {
    #[serde(skip)]
    pub kind: TransportKind,
    name: &'static str,
    pub available: bool,
    reason: Option<String>,
}

impl Device {
    fn new(port: &Port) -> Self {
        let attribute =
            |name| machine::read(&format!("/sys/class/infiniband/{}/{name}", port.device));
        Self {
            name: port.device.clone(),
            port: port.number,
            link: match (port.link, port.gid_kind) {
                (LinkLayer::InfiniBand, _) => "InfiniBand",
                (_, GidKind::RoceV2) => "RoCE v2",
                _ => "RoCE v1",
            },
            lid: port.address.lid,
            gid: port.address.gid.to_string(),
            gid_index: port.gid_index,
            mtu: port.address.mtu.bytes() as u64,
            firmware: attribute("fw_ver"),
            board: attribute("board_id"),
            summary: port.to_string(),
        }
    }
}

impl Info {
    pub fn gather(device: Option<&str>) -> Result<Self> {
        let ports = verbs::ports();
        let attempt = |&kind: &TransportKind| {
            let reason = match Native::settings(Some(kind), device).build() {
                Ok(_) => None,
                Err(SetupError::Unavailable { reason, .. }) => Some(reason),
                Err(other) => return Err(other),
            };
            Ok(Transport { kind, name: kind.name(), available: reason.is_none(), reason })
        };
        Ok(Self {
            format: 1,
            machine: Machine::this(),
            software_nic: machine::has_software_nic(),
            locked_memory_limit: getrlimit(Resource::Memlock).current,
            devices: ports.iter().flatten().map(Device::new).collect(),
            why_no_devices: ports.err().map(|error| error.to_string()),
            transports: TransportKind::ALL.iter().map(attempt).collect::<Result<_, _>>()?,
        })
    }
}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let locked =
            self.locked_memory_limit.map_or("unlimited".into(), |bytes| show_bytes(bytes as f64));
        writeln!(f, "{}\nLocked memory: {locked}", self.machine)?;
        writeln!(f, "\nRDMA devices{}", if self.software_nic { " (software NIC)" } else { "" })?;
        for Device { summary, firmware, board, .. } in &self.devices {
            write!(f, "  {summary}")?;
            for (name, value) in [("firmware", firmware), ("board", board)] {
                value.iter().try_for_each(|value| write!(f, ", {name} {value}"))?;
            }
            writeln!(f)?;
        }
        self.why_no_devices.iter().try_for_each(|why| writeln!(f, "  none: {why}"))?;
        writeln!(f, "\nTransports")?;
        self.transports.iter().try_for_each(|Transport { name, reason, .. }| match reason {
            None => writeln!(f, "  {name:6}available"),
            Some(reason) => writeln!(f, "  {name:6}unavailable: {reason}"),
        })
    }
}
