//! Settings from a file or from the environment.

use std::time::Duration;

use crate::{Error, Result, Source, os};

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
/// `release_idle_after` is a number of seconds.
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
    pub limit: Option<usize>,
    pub reserve: Option<usize>,
    pub source: Option<Source>,
    pub numa_node: Option<u32>,
    pub release_idle_after: Option<Duration>,
    pub check: Option<bool>,
    pub scrub: Option<bool>,
    pub copy_kernel: Option<bool>,
}

impl Config {
    /// Reads `PINPOOL_LIMIT`, `PINPOOL_RESERVE` and `PINPOOL_SOURCE`. Nothing else in this crate
    /// reads the environment.
    ///
    /// ```
    /// use pinpool::{Config, GIB, Pool};
    ///
    /// // 4 GiB, unless the operator says otherwise.
    /// let builder = Pool::builder().limit(4 * GIB).config(Config::from_env()?);
    /// # Ok::<(), pinpool::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Config`] for a bad or empty value, and for a name that looks like a setting but is
    /// not read: `PINPOOL_LIMT`, `pinpool_limit`, or `PINPOOL_SCRUB`, which has no variable. Other
    /// names are ignored, such as the `PINPOOL_PORT` that Kubernetes sets for a service.
    pub fn from_env() -> Result<Config> {
        let mut config = Config::default();
        for (key, value) in std::env::vars_os() {
            let (key, value) = (key.to_string_lossy(), value.to_string_lossy());
            match &*key {
                "PINPOOL_LIMIT" => config.limit = Some(parse_size(&key, &value)?),
                "PINPOOL_RESERVE" => config.reserve = Some(parse_size(&key, &value)?),
                "PINPOOL_SOURCE" => config.source = Some(Source::parse(&key, &value)?),
                _ if looks_like_a_setting(&key) => {
                    let known = "PINPOOL_LIMIT, PINPOOL_RESERVE and PINPOOL_SOURCE";
                    return Err(Error::config(
                        &key,
                        format!("there is no such variable, only {known}"),
                    ));
                }
                _ => {}
            }
        }
        Ok(config)
    }

    pub(super) fn or(self, other: Config) -> Config {
        Config {
            limit: self.limit.or(other.limit),
            reserve: self.reserve.or(other.reserve),
            source: self.source.or(other.source),
            numa_node: self.numa_node.or(other.numa_node),
            release_idle_after: self.release_idle_after.or(other.release_idle_after),
            check: self.check.or(other.check),
            scrub: self.scrub.or(other.scrub),
            copy_kernel: self.copy_kernel.or(other.copy_kernel),
        }
    }
}

/// Whether `key` is `PINPOOL_` and the name of any setting, give or take its case and two typos.
///
/// Whoever set such a variable expects it to work, so ignoring it would hide a mistake. The prefix
/// alone is not enough, since container platforms make variables from the names of services.
fn looks_like_a_setting(key: &str) -> bool {
    const SETTINGS: [&str; 8] = [
        "LIMIT",
        "RESERVE",
        "SOURCE",
        "NUMA_NODE",
        "RELEASE_IDLE_AFTER",
        "CHECK",
        "SCRUB",
        "COPY_KERNEL",
    ];
    key.to_uppercase()
        .strip_prefix("PINPOOL_")
        .is_some_and(|name| SETTINGS.iter().any(|setting| strsim::osa_distance(name, setting) <= 2))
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

#[cfg(feature = "serde")]
mod deserialize {
    use serde::{
        Deserialize, Deserializer,
        de::{Error as _, IgnoredAny},
    };

    use super::{Config, Duration, Error, Result, Source, parse_size};

    /// Any value, so that a wrong one can be refused by its key's name.
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Value {
        Flag(bool),
        Whole(u64),
        Number(f64),
        Text(String),
        Other(IgnoredAny),
    }

    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename = "Config", expecting = "pinpool's settings")]
    struct Written {
        limit: Option<Value>,
        reserve: Option<Value>,
        source: Option<Value>,
        numa_node: Option<Value>,
        release_idle_after: Option<Value>,
        check: Option<Value>,
        scrub: Option<Value>,
        copy_kernel: Option<Value>,
    }

    fn read<T>(
        key: &str,
        value: Option<Value>,
        parse: fn(&str, &str) -> Result<T>,
    ) -> Result<Option<T>> {
        let text = match value {
            None => return Ok(None),
            Some(Value::Flag(flag)) => flag.to_string(),
            Some(Value::Whole(number)) => number.to_string(),
            Some(Value::Number(number)) => number.to_string(),
            Some(Value::Text(text)) => text,
            Some(Value::Other(_)) => return Err(Error::config(key, "it takes one plain value")),
        };
        parse(key, &text).map(Some)
    }

    fn plain<T: std::str::FromStr>(key: &str, text: &str, expected: &str) -> Result<T> {
        text.parse().map_err(|_| Error::config(key, format!("{text:?} is not {expected}")))
    }

    fn seconds(key: &str, text: &str) -> Result<Duration> {
        Duration::try_from_secs_f64(plain(key, text, "a number of seconds")?)
            .map_err(|error| Error::config(key, format!("{text:?}: {error}")))
    }

    impl Written {
        fn parse(self) -> Result<Config> {
            let flag = |key: &str, text: &str| plain(key, text, "true or false");
            let node = |key: &str, text: &str| plain(key, text, "a node's number");
            Ok(Config {
                limit: read("limit", self.limit, parse_size)?,
                reserve: read("reserve", self.reserve, parse_size)?,
                source: read("source", self.source, Source::parse)?,
                numa_node: read("numa_node", self.numa_node, node)?,
                release_idle_after: read("release_idle_after", self.release_idle_after, seconds)?,
                check: read("check", self.check, flag)?,
                scrub: read("scrub", self.scrub, flag)?,
                copy_kernel: read("copy_kernel", self.copy_kernel, flag)?,
            })
        }
    }

    impl<'de> Deserialize<'de> for Config {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Config, D::Error> {
            Written::deserialize(deserializer)?.parse().map_err(D::Error::custom)
        }
    }
}
