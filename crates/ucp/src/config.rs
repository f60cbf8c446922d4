//! The `UCX_` settings that mean something here, read as UCX's users write them.

use std::{collections::BTreeMap, ffi::c_uint, mem::MaybeUninit, str::FromStr, time::Duration};

use drainline::{
    Builder, SetupError, TransportKind, TransportSet, units,
    verbs::{self, DeviceOptions},
};

use crate::{
    logger,
    status::Status,
    text::{Stream, Text},
};

const NAMES: [&str; 6] =
    ["TLS", "NET_DEVICES", "IB_GID_INDEX", "IB_SL", "IB_TRAFFIC_CLASS", CLOSE_TIMEOUT];

const CLOSE_TIMEOUT: &str = "DRAINLINE_CLOSE_TIMEOUT";
const DEFAULT_CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// The settings that were given, as text.
pub struct Config(BTreeMap<&'static str, String>);

impl Config {
    /// Reads `UCX_NAME`, or `PREFIX_UCX_NAME` where that is set.
    pub fn from_environment(prefix: &str) -> Self {
        let read = |name| {
            let plain = format!("UCX_{name}");
            let value = std::env::var(format!("{prefix}_{plain}")).or(std::env::var(plain));
            Some((name, value.ok()?))
        };
        Self(NAMES.into_iter().filter_map(read).collect())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !["", "auto"].contains(value))
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Status> {
        self.get(name).map(|value| value.parse().map_err(|_| self.invalid(name))).transpose()
    }

    fn invalid(&self, name: &str) -> Status {
        let value = self.get(name).unwrap_or_default();
        Status::INVALID_PARAM.because(format_args!("UCX_{name}={value} is not a number in range"))
    }

    /// Checks the settings, and says which of the things that they name are not here.
    pub fn resolve(&self) -> Result<Settings, Status> {
        let tls = self.get("TLS").unwrap_or("all");
        let Selection { allowed, named, lacking } = select(tls);
        if allowed.is_empty() {
            return Err(Status::NO_DEVICE.because(format_args!(
                "UCX_TLS={tls} leaves no transport; drainline has {}",
                TransportSet::all()
            )));
        }
        for name in lacking {
            log::warn!("UCX_TLS names {name}, which drainline does not have");
        }

        let mut device = DeviceOptions::default();
        device.name = self.get("NET_DEVICES").and_then(choose_device);
        device.gid_index = self.number("IB_GID_INDEX")?;
        device.service_level = self.number("IB_SL")?.unwrap_or_default();
        device.traffic_class = self.number("IB_TRAFFIC_CLASS")?.unwrap_or_default();
        Ok(Settings { allowed, named, device, close_timeout: self.close_timeout()? })
    }

    /// The `UCX_` setting is in seconds unless it has a unit. Without it the library's own variable holds, whose mistakes the library reports.
    fn close_timeout(&self) -> Result<Duration, Status> {
        let Some(text) = self.get(CLOSE_TIMEOUT) else {
            let ours = std::env::var(CLOSE_TIMEOUT)
                .ok()
                .and_then(|text| units::duration(text.trim()).ok());
            return Ok(ours.unwrap_or(DEFAULT_CLOSE_TIMEOUT));
        };
        let seconds =
            text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        seconds.or_else(|| units::duration(text).ok()).ok_or_else(|| self.invalid(CLOSE_TIMEOUT))
    }
}

/// What a context makes its workers from.
pub struct Settings {
    allowed: Vec<TransportKind>,
    /// Those whose absence is worth a warning.
    named: Vec<TransportKind>,
    device: DeviceOptions,
    pub close_timeout: Duration,
}

impl Settings {
    /// A worker with each allowed transport that works here.
    pub fn build(&self) -> Result<drainline::Worker, Status> {
        let builder =
            Builder::default().device(self.device.clone()).close_timeout(self.close_timeout);
        let mut kinds = self.allowed.clone();
        while !kinds.is_empty() {
            match builder.clone().transports(kinds.iter().copied()).build() {
                Ok(worker) => return Ok(worker),
                Err(ref error @ SetupError::Unavailable { transport, .. }) => {
                    let is_named = self.named.contains(&transport);
                    log::log!(
                        if is_named { log::Level::Warn } else { log::Level::Debug },
                        "{error}"
                    );
                    kinds.retain(|&kind| kind != transport);
                }
                Err(error) => return Err(Status::IO_ERROR.because(error)),
            }
        }
        Err(Status::NO_DEVICE.because("none of the transports that UCX_TLS allows works here"))
    }

    /// What UCX would call each transport and device that a worker gets. Open MPI chooses by these names.
    pub fn resources(&self) -> Vec<String> {
        let Ok(worker) = self.build() else { return Vec::new() };
        let port = worker.port().map(port_name).unwrap_or_default();
        let resource = |kind| match kind {
            TransportKind::Loopback => "self/memory".into(),
            TransportKind::SharedMemory => "posix/memory".into(),
            // UCX has no XRC, and Open MPI would pass over a name that it does not know.
            TransportKind::RcX | TransportKind::Xrc => format!("rc_mlx5/{port}"),
            TransportKind::DcX => format!("dc_mlx5/{port}"),
            other => format!("{other}_verbs/{port}"),
        };
        worker.address().transports().iter().map(resource).collect()
    }
}

fn port_name(port: &verbs::Port) -> String {
    format!("{}:{}", port.device, port.number)
}

/// Whether a list is of things to leave out, and its items.
fn items(list: &str) -> (bool, Vec<&str>) {
    let items = list.trim_start_matches('^').split(',').map(str::trim);
    (list.starts_with('^'), items.filter(|item| !item.is_empty()).collect())
}

/// The port to ask for. If none fits `list`, that is a name which no device has, so that the error gives it.
fn choose_device(list: &str) -> Option<String> {
    let (excludes, names) = items(list);
    if !excludes && names.contains(&"all") {
        return None;
    }
    let fits = |port: &&verbs::Port| {
        names.iter().any(|&name| name == port.device || name == port_name(port)) != excludes
    };
    Some(verbs::ports().unwrap_or_default().iter().find(fits).map_or(list.into(), port_name))
}

#[derive(Debug, Default)]
struct Selection {
    allowed: Vec<TransportKind>,
    named: Vec<TransportKind>,
    lacking: Vec<String>,
}

/// Reads a value of `UCX_TLS`.
fn select(list: &str) -> Selection {
    let list = list.to_ascii_lowercase();
    let (excludes, names) = items(&list);
    let (mut selection, mut listed) = (Selection::default(), Vec::new());
    for name in names.into_iter().map(|name| name.trim_start_matches('\\')) {
        let ours = match name {
            "mm" => "sm",
            // These are single ways of sharing memory, so leaving out one leaves the others.
            "posix" | "sysv" | "xpmem" | "cma" | "knem" if excludes => continue,
            "posix" | "sysv" | "xpmem" | "cma" | "knem" => "sm",
            "rc_mlx5" => "rc_x",
            "dc" | "dc_mlx5" => "dc_x",
            "rc_v" | "rc_verbs" => "rc",
            "ud_v" | "ud_verbs" | "ud_x" | "ud_mlx5" => "ud",
            other => other,
        };
        let members = TransportKind::ALL.iter().copied().filter(|kind| match name {
            "all" => true,
            "ib" => !matches!(kind, TransportKind::Loopback | TransportKind::SharedMemory),
            "rc" => kind.name().starts_with("rc"),
            _ => ours.parse() == Ok(*kind),
        });
        listed.extend(members.clone());
        match members.clone().next() {
            _ if excludes || name == "all" => {}
            Some(best) => selection.named.push(best),
            None => selection.lacking.push(name.into()),
        }
    }
    let is_allowed = |kind: &TransportKind| listed.contains(kind) != excludes;
    selection.allowed = TransportKind::ALL.iter().copied().filter(is_allowed).collect();
    selection
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(
    prefix: Text,
    file: Text,
    out: &mut MaybeUninit<Box<Config>>,
) -> Status {
    logger::start();
    if !file.read().is_empty() {
        return Status::unsupported("a configuration file");
    }
    out.write(Box::new(Config::from_environment(&prefix.read())));
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(_: Box<Config>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(config: &mut Config, name: Text, value: Text) -> Status {
    let name = name.read();
    let Some(name) = NAMES.into_iter().find(|&known| known == name) else {
        return Status::NO_ELEM.because(format_args!("drainline has no setting {name}"));
    };
    config.0.insert(name, value.read().into());
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_print(config: &Config, stream: Stream, title: Text, _flags: c_uint) {
    stream.print(&format!("# {}\n", title.read()));
    for name in NAMES {
        stream.print(&format!("UCX_{name}={}\n", config.get(name).unwrap_or("auto")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use TransportKind::{DcX, Loopback, RcX, SharedMemory};

    #[test]
    fn transport_lists_mean_what_they_do_to_ucx() {
        let kinds = [Loopback, SharedMemory, RcX, DcX];
        for (list, expected) in [
            ("all", &kinds[..]),
            ("rc,sm", &[SharedMemory, RcX]),
            ("RC_X, shm,self", &[Loopback, SharedMemory, RcX]),
            ("\\dc_mlx5,posix", &[SharedMemory, DcX]),
            ("ib", &[RcX, DcX]),
            ("^dc", &[Loopback, SharedMemory, RcX]),
            ("^ib,tcp", &[Loopback, SharedMemory]),
            ("^cma", &kinds),
            ("tcp", &[]),
        ] {
            let mut allowed = select(list).allowed;
            allowed.retain(|kind| kinds.contains(kind));
            assert_eq!(allowed, expected, "{list}");
        }
    }

    #[test]
    fn the_plain_transports_answer_to_each_of_their_names() {
        use TransportKind::{Rc, Ud, Xrc};
        for (list, expected) in [
            ("rc_v", &[Rc][..]),
            ("rc", &[RcX, Rc]),
            ("ud,ud_v,ud_x", &[Ud]),
            ("xrc", &[Xrc]),
            ("ib", &[RcX, DcX, Rc, Xrc, Ud]),
        ] {
            assert_eq!(select(list).allowed, expected, "{list}");
        }
    }

    #[test]
    fn a_close_timeout_is_in_seconds_unless_it_has_a_unit() {
        let read = |text: &str| Config([(CLOSE_TIMEOUT, text.into())].into()).close_timeout().ok();
        let quarter = Some(Duration::from_millis(250));
        assert_eq!(["0.25", "250ms", "-1"].map(read), [quarter, quarter, None]);
    }

    #[test]
    fn only_what_was_asked_for_by_name_is_missed() {
        let Selection { named, lacking, .. } = select("all,cuda_copy,dc");
        assert_eq!((named, lacking), (vec![DcX], vec!["cuda_copy".into()]));
        assert!(select("^tcp").lacking.is_empty());
    }
}
