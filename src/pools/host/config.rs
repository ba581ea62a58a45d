//! Settings from a file or from the environment.

use std::time::Duration;

use crate::base::{
    error::{Error, Result},
    os,
};
use crate::heap::source::Source;

/// Makes all that names every setting from the one table of their names, types and parsers.
macro_rules! settings {
    ($(#[$attribute:meta])* pub struct Config { $($name:ident: $type:ty = $parse:expr,)* }) => {
        $(#[$attribute])*
        pub struct Config {
            $(pub $name: Option<$type>,)*
        }

        const NAMES: &[&str] = &[$(stringify!($name)),*];

        impl Config {
            /// Parses the setting called `name`. An error calls it `key`, as the user did.
            fn set(&mut self, name: &str, key: &str, text: &str) -> Result<()> {
                match name {
                    $(stringify!($name) => self.$name = Some($parse(key, text)?),)*
                    _ => unreachable!("{name} is one of the names"),
                }
                Ok(())
            }

            pub(super) fn or(self, other: Config) -> Config {
                Config { $($name: self.$name.or(other.$name),)* }
            }
        }

        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for Config {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Config, D::Error> {
                #[derive(serde::Deserialize)]
                #[serde(deny_unknown_fields, rename = "Config", expecting = "pinpool's settings")]
                struct Written {
                    $($name: Option<Value>,)*
                }
                let written = Written::deserialize(from)?;
                Value::all([$(written.$name),*]).map_err(serde::de::Error::custom)
            }
        }
    };
}

settings! {
    /// Settings for [`Builder::config`](crate::Builder::config). Each field is the builder's method of
    /// that name, and `None` leaves it alone.
    ///
    /// With the `serde` feature it deserialises from any self-describing format. An unknown key or a
    /// bad value is an error that names it. Sizes are a number of bytes or text:
    ///
    /// | Text | Bytes |
    /// |---|---|
    /// | `4GiB`, `4 gib`, `4Gi` | 4 x 2^30 |
    /// | `4GB`, `4 gb`, `4G` | 4 x 10^9 |
    /// | `1.5G` | 1.5 x 10^9 |
    /// | `25%` | a quarter of the memory that the process may use |
    ///
    /// `release_idle_after` is a number of seconds, and a switch is `true`, `false`, `1` or `0`.
    ///
    /// ```
    /// use pinpool::{Config, GIB, Pool};
    ///
    /// // `PINPOOL_LIMIT`, if it is set, replaces this default.
    /// let builder = Pool::builder().limit(GIB).config(Config::from_env()?);
    /// # Ok::<(), pinpool::Error>(())
    /// ```
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    #[non_exhaustive]
    #[allow(missing_docs, reason = "the builder documents each")]
    pub struct Config {
        limit: usize = parse_size,
        reserve: usize = parse_size,
        source: Source = Source::parse,
        numa_node: u32 = parse_node,
        release_idle_after: Duration = parse_seconds,
        check: bool = parse_flag,
        scrub: bool = parse_flag,
        copy_kernel: bool = parse_flag,
    }
}

impl Config {
    /// Reads each setting from the variable of its name, such as `PINPOOL_LIMIT` or `PINPOOL_NUMA_NODE`.
    /// Nothing else in this crate reads the environment.
    ///
    /// # Errors
    ///
    /// [`Error::Config`] for a bad or empty value, and for a name that is nearly a setting's, such as
    /// `PINPOOL_LIMT` or `pinpool_limit`. Other names are ignored, such as the `PINPOOL_PORT` that
    /// Kubernetes sets for a service.
    pub fn from_env() -> Result<Config> {
        let mut config = Config::default();
        for (key, value) in std::env::vars_os() {
            let (key, value) = (key.to_string_lossy(), value.to_string_lossy());
            let Some(name) = nearest_setting(&key) else { continue };
            let variable = format!("PINPOOL_{}", name.to_uppercase());
            if key != variable {
                return Err(Error::config(
                    &key,
                    format!("there is no such variable; use {variable}"),
                ));
            }
            config.set(name, &key, &value)?;
        }
        Ok(config)
    }
}

/// The setting that `key` names after `PINPOOL_`, give or take its case and two typos.
///
/// Whoever set such a variable expects it to work, so ignoring it would hide a mistake. The prefix
/// alone is not enough, since container platforms make variables from the names of services.
fn nearest_setting(key: &str) -> Option<&'static str> {
    let key = key.to_lowercase();
    let written = key.strip_prefix("pinpool_")?;
    NAMES.iter().copied().find(|name| strsim::osa_distance(written, name) <= 2)
}

fn parse_size(key: &str, text: &str) -> Result<usize> {
    let bytes = match text.trim().strip_suffix('%') {
        Some(percent) => {
            let all = os::memory::usable()? as f64;
            let percent = percent.trim().parse().ok().filter(|p| (0.0..=100.0).contains(p));
            percent.map(|percent: f64| (all * percent / 100.0) as usize)
        }
        // The parser would read `1 5G` as 15G, and round a bare `0.25` to no bytes at all.
        None if text.split_whitespace().skip(1).any(|word| word.contains(char::is_numeric)) => None,
        None if text.trim().parse::<f64>().is_ok_and(|bytes| bytes.fract() != 0.0) => None,
        None => parse_size::parse_size(text.trim()).ok().and_then(|bytes| bytes.try_into().ok()),
    };
    let problem = || format!("{text:?} is not a size; write it like 4GiB, 1.5G, 4096 or 25%");
    bytes.ok_or_else(|| Error::config(key, problem()))
}

fn parse_node(key: &str, text: &str) -> Result<u32> {
    text.trim().parse().map_err(|_| Error::config(key, format!("{text:?} is not a node's number")))
}

fn parse_seconds(key: &str, text: &str) -> Result<Duration> {
    let seconds =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or_else(|| Error::config(key, format!("{text:?} is not a number of seconds")))
}

fn parse_flag(key: &str, text: &str) -> Result<bool> {
    match &*text.trim().to_lowercase() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => Err(Error::config(key, format!("{text:?} is not true or false"))),
    }
}

/// Any value, so that a wrong one can be refused by its key's name.
#[cfg(feature = "serde")]
#[derive(serde::Deserialize)]
#[serde(untagged)]
enum Value {
    Flag(bool),
    Whole(u64),
    Number(f64),
    Text(String),
    Other(serde::de::IgnoredAny),
}

#[cfg(feature = "serde")]
impl Value {
    /// The settings that these values give, in the order of [`NAMES`].
    fn all(values: [Option<Value>; NAMES.len()]) -> Result<Config> {
        let mut config = Config::default();
        for (name, value) in NAMES.iter().zip(values) {
            let text = match value {
                None => continue,
                Some(Value::Flag(flag)) => flag.to_string(),
                Some(Value::Whole(number)) => number.to_string(),
                Some(Value::Number(number)) => number.to_string(),
                Some(Value::Text(text)) => text,
                Some(Value::Other(_)) => {
                    return Err(Error::config(name, "it takes one plain value"));
                }
            };
            config.set(name, name, &text)?;
        }
        Ok(config)
    }
}
