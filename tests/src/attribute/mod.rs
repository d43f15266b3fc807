mod arguments;
mod blocking;
mod borrowed_connections;
mod error_types;
mod functions;
mod hidden_writes;
mod retrying;
#[cfg(target_os = "linux")]
mod success_cost;
