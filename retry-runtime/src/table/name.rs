use super::error::TableError;
use crate::dialects::table::{TableDialect, TableNames};

/// A validated table name.
pub(crate) struct TableName {
    /// The table's name, after its schema's if it has one.
    parts: Vec<String>,
    index_suffix: &'static str,
}

impl TableName {
    pub(crate) fn parse<E: TableError>(name: &str, index_suffix: &'static str) -> Result<Self, E> {
        let is_valid = |part: &String| {
            (1..=55).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        let parts: Vec<_> = name.split('.').map(str::to_owned).collect();
        if parts.len() > 2 || !parts.iter().all(is_valid) {
            let rule = "`name` or `schema.name`, each of up to 55 letters, digits and underscores";
            return Err(E::new(format!("the {}'s table is {rule}", E::OWNER), None));
        }
        Ok(Self { parts, index_suffix })
    }

    pub(crate) fn quote(&self, dialect: &dyn TableDialect) -> TableNames {
        let name = self.parts.iter().map(|part| dialect.quote_name(part)).collect::<Vec<_>>().join(".");
        let index_name = dialect.quote_name(&format!("{}_{}", self.parts[self.parts.len() - 1], self.index_suffix));
        TableNames { name, index_name }
    }
}
