use std::sync::LazyLock;

use testbed::RabbitMq;

pub static SHARED: LazyLock<RabbitMq> = LazyLock::new(RabbitMq::start);

pub async fn connect(url: impl AsRef<str>) -> lapin::Result<lapin::Connection> {
    lapin::Connection::connect(url.as_ref(), Default::default()).await
}

pub fn url_at(credentials: &str, port: u16) -> String {
    format!("amqp://{credentials}@127.0.0.1:{port}/%2f")
}

/// Adds a user with all permissions and the password `secret`, and returns the user name.
pub fn add_user() -> String {
    let name = super::unique_name("user");
    SHARED.ctl(&["add_user", &name, "secret"]);
    SHARED.ctl(&["set_permissions", &name, ".*", ".*", ".*"]);
    name
}
