//! Settings. Flags, the YAML file and the environment are read here and nowhere else.

mod access;
mod cli;
mod env;
mod error;
mod fields;
mod file;
mod graphs;
mod hardware;
mod health;
mod hub;
mod images;
mod keys;
mod limits;
mod lora;
mod model_list;
mod models;
mod overrides;
mod parallel;
mod scheduler;
mod secret;
mod settings;
mod speculation;
mod spelling;
mod store;
mod telemetry;
mod tenants;
mod tls;
mod transceiver;
mod yaml;

pub(crate) use self::access::AccessSettings;
pub(crate) use self::cli::{
    BenchFlags, Cli, Command, CudaCheckFlags, GenerationConfig, LogFormat, ReasoningParser, RunBatchFlags, ServeFlags,
    ToolParser, spell_out,
};
pub use self::env::Environment;
pub(crate) use self::env::OtelEnvironment;
use self::error::SettingError;
pub(crate) use self::hardware::SharedHardware;
pub(crate) use self::hub::{HubEnvironment, Timeout};
pub(crate) use self::images::{ImageSettings, MediaDomains};
pub(crate) use self::limits::LimitSettings;
pub(crate) use self::lora::{LoraSettings, check_adapter_name};
pub(crate) use self::models::ModelKeys;
pub(crate) use self::secret::Secret;
pub use self::settings::Settings;
pub(crate) use self::store::{StoreLocation, StoreSettings};
pub(crate) use self::telemetry::BucketBounds;
pub use self::telemetry::{Otlp, TelemetrySettings};
pub(crate) use self::tenants::{DEFAULT_TENANT, KeyDigest, TenantSettings};
pub(crate) use self::tls::TlsSettings;
pub(crate) use self::transceiver::TransceiverSettings;
