//! Tests specific to one driver or database. Shared behaviour is tested in `conformance`.

mod borrowed;
mod diesel;
mod errors;
mod older_versions;
mod sea_orm_mysql;
mod sqlite;
