//! The `DRAINLINE_` variables, by which an operator changes a program's defaults.

use std::{ffi::OsString, time::Duration};

use super::Builder;
use crate::{TransportKind, units};

const PREFIX: &str = "DRAINLINE_";
/// The project's own tests name theirs so.
const TEST_PREFIX: &str = "DRAINLINE_TEST_";

type Apply = fn(Builder, &str) -> Result<Builder, String>;

const VARIABLES: &[(&str, Apply)] = &[
    ("DRAINLINE_TRANSPORTS", |builder, text| Ok(builder.transports(transports(text)?))),
    ("DRAINLINE_DEVICE", |mut builder, text| {
        builder.nic.device.name = Some(text.to_owned());
        Ok(builder)
    }),
    ("DRAINLINE_GID_INDEX", |mut builder, text| {
        builder.nic.device.gid_index = Some(byte(text)?);
        Ok(builder)
    }),
    ("DRAINLINE_SERVICE_LEVEL", |mut builder, text| {
        builder.nic.device.service_level =
            Some(byte(text)?).filter(|&level| level < 16).ok_or("it must be from 0 to 15")?;
        Ok(builder)
    }),
    ("DRAINLINE_TRAFFIC_CLASS", |mut builder, text| {
        builder.nic.device.traffic_class = byte(text)?;
        Ok(builder)
    }),
    ("DRAINLINE_DC_THRESHOLD", |builder, text| {
        Ok(builder.dc_threshold(units::count(text)? as usize))
    }),
    (
        "DRAINLINE_UNEXPECTED_BYTES",
        |builder, text| Ok(builder.unexpected_bytes(units::size(text)?)),
    ),
    ("DRAINLINE_UNEXPECTED_MESSAGES", |builder, text| {
        Ok(builder.unexpected_messages(units::count(text)? as usize))
    }),
    ("DRAINLINE_HANDOVER_LIMIT", |builder, text| Ok(builder.handover_limit(units::size(text)?))),
    ("DRAINLINE_CONNECT_TIMEOUT", |builder, text| {
        Ok(builder.connect_timeout(units::duration(text)?))
    }),
    ("DRAINLINE_CLOSE_TIMEOUT", |builder, text| Ok(builder.close_timeout(units::duration(text)?))),
    ("DRAINLINE_UD_TIMEOUT", |builder, text| Ok(builder.ud_timeout(units::duration(text)?))),
    ("DRAINLINE_SPIN", |builder, text| {
        Ok(builder.spin(match &*text.to_lowercase() {
            zero if zero.trim_end_matches(char::is_alphabetic).trim() == "0" => Duration::ZERO,
            "forever" => Duration::MAX,
            _ => units::duration(text)
                .map_err(|complaint| format!("{complaint}, or be 0 or forever"))?,
        }))
    }),
];

/// What UCX calls some of these settings.
const UCX_NAMES: &[(&str, &str)] =
    &[("DRAINLINE_TLS", "DRAINLINE_TRANSPORTS"), ("DRAINLINE_NET_DEVICES", "DRAINLINE_DEVICE")];

/// The candidate that `text` is most like, and how many edits lie between them.
fn nearest<'a>(text: &str, candidates: impl Iterator<Item = &'a str>) -> (usize, &'a str) {
    let distances = candidates.map(|name| (strsim::damerau_levenshtein(text, name), name));
    distances.min_by_key(|&(edits, _)| edits).unwrap_or_default()
}

fn no_such_setting(name: &str) -> String {
    let meant = match UCX_NAMES.iter().find(|(theirs, _)| *theirs == name) {
        Some((_, ours)) => ours,
        None => nearest(name, VARIABLES.iter().map(|(known, _)| *known)).1,
    };
    format!("there is no such setting; did you mean {meant}?")
}

fn byte(text: &str) -> Result<u8, String> {
    units::count(text)?.try_into().map_err(|_| format!("{text:?} is more than 255"))
}

fn transports(text: &str) -> Result<Vec<TransportKind>, String> {
    let names: Vec<_> = text.split([',', ';', ' ']).filter(|name| !name.is_empty()).collect();
    if names.is_empty() || text.starts_with('^') || text.eq_ignore_ascii_case("all") {
        return Err(
            "list the transports to use, like sm,rc_x, or unset it for all that work".into()
        );
    }
    let parse = |name: &str| {
        let known = TransportKind::ALL.iter().map(|kind| kind.name());
        name.parse().map_err(|unknown| match nearest(&name.to_lowercase(), known) {
            (..=1, meant) => format!("{unknown}; did you mean {meant}?"),
            _ => format!("{unknown}"),
        })
    };
    names.into_iter().map(parse).collect()
}

impl Builder {
    /// Applies those of `variables` that are ours. An empty one counts as unset.
    pub(super) fn with_variables(
        mut self,
        variables: impl Iterator<Item = (OsString, OsString)>,
    ) -> Self {
        for (name, value) in variables {
            let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
            let (upper, value) = (name.to_uppercase(), value.trim());
            if !upper.starts_with(PREFIX) || upper.starts_with(TEST_PREFIX) || value.is_empty() {
                continue;
            }
            let applied = match VARIABLES.iter().find(|(known, _)| *known == upper) {
                Some((_, apply)) => apply(self.clone(), value),
                None => Err(no_such_setting(&upper)),
            };
            match applied {
                Ok(builder) => self = builder,
                Err(complaint) => {
                    self.bad_variable = self.bad_variable.or(Some((name.into_owned(), complaint)))
                }
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::DeviceOptions;

    fn with(variables: &[(&str, &str)]) -> Builder {
        Builder::unconfigured()
            .with_variables(variables.iter().map(|&(name, value)| (name.into(), value.into())))
    }

    #[test]
    fn values_are_read_as_people_type_them_and_the_program_has_the_last_word() {
        let builder = with(&[
            ("DRAINLINE_TRANSPORTS", " SM, rc-x\r"),
            ("drainline_unexpected_bytes", "1 MiB"),
            ("DRAINLINE_UNEXPECTED_MESSAGES", "1e6"),
            ("DRAINLINE_CLOSE_TIMEOUT", "1.5s"),
            ("DRAINLINE_SPIN", "Forever"),
            ("DRAINLINE_DEVICE", ""),
            ("DRAINLINE_TEST_ANYTHING", "1"),
            ("PATH", "/bin"),
        ]);
        assert_eq!(builder.bad_variable, None);
        assert_eq!(builder.transports.unwrap().to_string(), "sm, rc_x");
        assert_eq!((builder.budget.bytes, builder.budget.messages), (1 << 20, 1_000_000));
        assert_eq!(
            (builder.close_timeout, builder.spin),
            (Duration::from_millis(1500), Duration::MAX)
        );
        assert_eq!(builder.nic.device.name, None);
        assert_eq!(builder.spin(Duration::ZERO).spin, Duration::ZERO);
    }

    #[test]
    fn a_misspelt_name_or_value_is_refused_with_the_nearest_right_one() {
        for (variable, value, expected) in [
            ("DRAINLINE_TRANSPORT", "sm", "did you mean DRAINLINE_TRANSPORTS?"),
            ("DRAINLINE_TRANSPORTS", "sm,rcx", "did you mean rc"),
            ("DRAINLINE_TLS", "sm", "did you mean DRAINLINE_TRANSPORTS?"),
            ("DRAINLINE_TRANSPORTS", ",", "list the transports to use"),
            ("DRAINLINE_TRANSPORTS", "^rc", "list the transports to use"),
            ("DRAINLINE_CLOSE_TIMEOUT", "10", "needs one of the units"),
            ("DRAINLINE_GID_INDEX", "256", "more than 255"),
        ] {
            let refusal = with(&[(variable, value)]).build().unwrap_err().to_string();
            assert!(refusal.starts_with(variable) && refusal.contains(expected), "{refusal}");
        }
    }

    #[test]
    fn device_options_override_only_the_variables_that_they_set() {
        let options = DeviceOptions { traffic_class: 8, ..Default::default() };
        let variables = [("DRAINLINE_DEVICE", "roceP2p1s0"), ("DRAINLINE_TRAFFIC_CLASS", "4")];
        let device = with(&variables).device(options).nic.device;
        assert_eq!((device.name.as_deref(), device.traffic_class), (Some("roceP2p1s0"), 8));
    }

    #[test]
    fn a_device_that_is_named_and_missing_is_an_error() {
        let refusal = with(&[("DRAINLINE_DEVICE", "mlx5_99")]).build();
        assert!(matches!(refusal, Err(crate::SetupError::Unavailable { .. })), "{refusal:?}");
    }

    #[test]
    fn the_manual_lists_every_variable() {
        let manual = include_str!("../../docs/settings.md");
        assert_eq!(
            VARIABLES.iter().find(|(name, _)| !manual.contains(name)).map(|(name, _)| name),
            None
        );
    }
}
