//! A recursive-descent parser for filters, which also checks field names and literal types.
//!
//! ```text
//! filter      = disjunction | search word
//! disjunction = conjunction { "or" conjunction }
//! conjunction = term { "and" term }
//! term        = "not" term | "(" disjunction ")" | field [ operator value | "in" "{" value { [ "," ] value } "}" ]
//! ```

use std::cmp::Ordering;

use super::error::FilterParseError;
use super::expression::{Comparison, Expression, Literal, OrderOperator};
use super::fields::{FIELDS, Field, FieldType, Scope, get_wire_field_names};
use super::lexer::{Lexer, OPERATORS, Token};
use crate::base::text::{find_closest_match, parse_duration};

/// The maximum nesting of `not` and parentheses, which bounds the recursion of parsing and evaluation.
const MAX_NESTING_DEPTH: usize = 64;
/// An error message lists all values of an enumeration that has at most this many.
const MAX_LISTED_VALUES: usize = 16;

const AND_KEYWORDS: &[&str] = &["and", "&&"];
const OR_KEYWORDS: &[&str] = &["or", "||"];
const ORDER_OPERATORS: [([&str; 2], OrderOperator); 4] = [
    (["<", "lt"], Ordering::is_lt),
    (["<=", "le"], Ordering::is_le),
    ([">", "gt"], Ordering::is_gt),
    ([">=", "ge"], Ordering::is_ge),
];

type ParseResult<T> = Result<T, FilterParseError>;

/// Parses `text` with the fields of `scope`. Returns `None` if `text` is blank.
///
/// If `allows_search` is set, a single word that names no field or method stands for `text contains WORD`.
pub fn parse_filter(text: &str, scope: Scope, allows_search: bool) -> ParseResult<Option<Expression>> {
    if text.trim().is_empty() {
        return Ok(None);
    }
    if allows_search && let Some(word) = parse_search_word(text) {
        if scope == Scope::Findings {
            return Err(Lexer::new(text).build_error(&word.span, "a search finds messages; use `amqpscope messages`"));
        }
        return Ok(Some(Expression::AnyValue(Field::Text, Comparison::Contains(word.text.into()))));
    }
    let mut parser = Parser { lexer: Lexer::new(text), scope };
    let expression = parser.parse_disjunction(0)?;
    let trailing = parser.lexer.next_token()?;
    if trailing.is_end() {
        Ok(Some(expression))
    } else if trailing.is_one_of(&[")"]) {
        Err(parser.build_error(&trailing, "this `)` closes nothing"))
    } else {
        Err(parser.build_error(&trailing, "expected `and` or `or` here; put text with spaces in quotes"))
    }
}

/// Returns the only token of `text`, unless it has a meaning in the language.
fn parse_search_word(text: &str) -> Option<Token> {
    let mut lexer = Lexer::new(text);
    let token = lexer.next_token().ok()?;
    let is_reserved = || {
        token.is_one_of(&OPERATORS)
            || Field::Method.get_enum_values().contains(&token.text.as_str()) && token.text.contains('.')
            || Parser { lexer, scope: Scope::Everything }.parse_field(&token).is_ok()
    };
    (lexer.peek_token().ok()?.is_end() && (token.is_quoted || !is_reserved())).then_some(token)
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    scope: Scope,
}

impl Parser<'_> {
    fn build_error(&self, token: &Token, message: impl Into<String>) -> FilterParseError {
        self.lexer.build_error(&token.span, message)
    }

    fn parse_disjunction(&mut self, depth: usize) -> ParseResult<Expression> {
        let mut operands = vec![self.parse_conjunction(depth)?];
        while self.lexer.accept_keyword(OR_KEYWORDS)? {
            operands.push(self.parse_conjunction(depth)?);
        }
        Ok(Expression::Or(operands))
    }

    fn parse_conjunction(&mut self, depth: usize) -> ParseResult<Expression> {
        let mut operands = vec![self.parse_term(depth)?];
        while self.lexer.accept_keyword(AND_KEYWORDS)? {
            operands.push(self.parse_term(depth)?);
        }
        Ok(Expression::And(operands))
    }

    fn parse_term(&mut self, depth: usize) -> ParseResult<Expression> {
        let token = self.lexer.next_token()?;
        if depth > MAX_NESTING_DEPTH {
            return Err(self.build_error(&token, format!("a filter may be nested at most {MAX_NESTING_DEPTH} deep")));
        }
        if token.is_one_of(&["not", "!"]) {
            return Ok(Expression::Not(Box::new(self.parse_term(depth + 1)?)));
        }
        if token.is_one_of(&["("]) {
            let expression = self.parse_disjunction(depth + 1)?;
            self.lexer.expect_keyword(")", "expected `)` here")?;
            return Ok(expression);
        }
        self.parse_comparison(&token)
    }

    /// Parses the operator and operand, if any, that follow the field name in `field_token`.
    fn parse_comparison(&mut self, field_token: &Token) -> ParseResult<Expression> {
        let (field, field_type) = self.parse_field(field_token)?;
        let field_name = &field_token.text;
        let next = self.lexer.peek_token()?;
        if next.is_end() || next.is_one_of(&[")"]) || next.is_one_of(AND_KEYWORDS) || next.is_one_of(OR_KEYWORDS) {
            return Ok(Expression::AnyValue(field, Comparison::Present));
        }

        let operator = self.lexer.next_token()?;
        let order_operator = ORDER_OPERATORS.iter().find(|(keywords, _)| operator.is_one_of(keywords));
        let is_negated = operator.is_one_of(&["!=", "ne"]);
        let comparison = if let Some(&(_, order_operator)) = order_operator {
            let literal = self.parse_literal(&field, field_type)?;
            if matches!(field, Field::Severity | Field::Confidence) {
                expand_enum_order(&field, order_operator, &literal)
            } else if matches!(field_type, FieldType::Enum | FieldType::Flag) {
                return Err(self.build_error(&operator, format!("`{field_name}` has no order; use `==` or `in`")));
            } else {
                Comparison::Order(order_operator, literal)
            }
        } else if is_negated || operator.is_one_of(&["==", "=", "eq"]) {
            Comparison::OneOf(vec![self.parse_literal(&field, field_type)?])
        } else if operator.is_one_of(&["in"]) {
            Comparison::OneOf(self.parse_set(&field, field_type)?)
        } else if operator.is_one_of(&["contains", "matches", "~"]) {
            if !matches!(field_type, FieldType::Text | FieldType::Enum | FieldType::Dynamic) {
                return Err(self.build_error(&operator, format!("`{field_name}` is not text; use `==`, `<` or `>`")));
            }
            self.parse_text_search(&operator)?
        } else {
            return Err(self.build_error(&operator, describe_unknown_operator(&operator.text)));
        };
        Ok(if is_negated { Expression::NoValue(field, comparison) } else { Expression::AnyValue(field, comparison) })
    }

    /// Resolves `token` to a predefined field, an application header or a wire field, in that order of precedence.
    fn parse_field(&mut self, token: &Token) -> ParseResult<(Field, FieldType)> {
        let name = token.text.as_str();
        if name.is_empty() || token.is_quoted || OPERATORS.contains(&name) {
            return Err(self.build_error(token, "expected a field here, as in `queue == \"orders\"`"));
        }
        if let Some(spec) = FIELDS.iter().find(|spec| spec.name == name && spec.is_in_scope(self.scope)) {
            return Ok((spec.field.clone(), spec.field_type));
        }
        if let Some(suffix) = name.strip_prefix("header.").or(name.strip_prefix("headers."))
            && self.scope != Scope::Findings
        {
            // A header name with special characters is a separate, quoted token: `header."odd name"`.
            let header_name = if suffix.is_empty() { self.lexer.next_token()?.text } else { suffix.into() };
            return Ok((Field::Header(header_name.into()), FieldType::Dynamic));
        }
        match get_wire_field_names(self.scope).into_iter().find(|&wire_name| wire_name == name) {
            Some(wire_name) => Ok((Field::Wire(wire_name), FieldType::Dynamic)),
            None => Err(self.build_error(token, describe_unknown_field(name, self.scope))),
        }
    }

    fn next_value_token(&mut self) -> ParseResult<Token> {
        let token = self.lexer.next_token()?;
        if token.is_end() || token.is_one_of(&OPERATORS) {
            return Err(self.build_error(&token, "expected a value here"));
        }
        Ok(token)
    }

    fn parse_literal(&mut self, field: &Field, field_type: FieldType) -> ParseResult<Literal> {
        let token = self.next_value_token()?;
        match parse_literal_number(&token.text, field, field_type) {
            Ok(number) => Ok(Literal { text: token.text.into(), number }),
            Err(message) => Err(self.build_error(&token, message)),
        }
    }

    fn parse_set(&mut self, field: &Field, field_type: FieldType) -> ParseResult<Vec<Literal>> {
        self.lexer.expect_keyword("{", "expected a set here, as in `in {1, 2}`")?;
        let mut literals = Vec::new();
        loop {
            literals.push(self.parse_literal(field, field_type)?);
            self.lexer.accept_keyword(&[","])?;
            if self.lexer.accept_keyword(&["}"])? {
                return Ok(literals);
            }
        }
    }

    /// Parses the operand of `operator`: a substring for `contains`, and otherwise a regular expression.
    fn parse_text_search(&mut self, operator: &Token) -> ParseResult<Comparison> {
        let token = self.next_value_token()?;
        if operator.is_one_of(&["contains"]) {
            return Ok(Comparison::Contains(token.text.into()));
        }
        regex::bytes::Regex::new(&token.text).map(Comparison::Matches).map_err(|error| {
            // The regex crate's message repeats the pattern with carets of its own, and ends with the cause.
            let message = error.to_string();
            let cause = message.rsplit("error: ").next().unwrap_or_default();
            self.build_error(&token, format!("this is not a regular expression: {cause}"))
        })
    }
}

/// Checks the literal `text` against `field_type`, and returns its numeric value if it has one, or an error message.
fn parse_literal_number(text: &str, field: &Field, field_type: FieldType) -> Result<Option<f64>, String> {
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite());
    let flag = text.parse::<bool>().ok().map(f64::from);
    Ok(match field_type {
        FieldType::Text => None,
        FieldType::Dynamic => number.or(flag),
        FieldType::Number => Some(number.ok_or("expected a number here")?),
        FieldType::Flag => Some(flag.or(number).ok_or("expected `true` or `false` here")?),
        FieldType::Duration => Some(parse_duration(text)?.as_secs_f64()),
        FieldType::Size => {
            let size = text.parse::<bytesize::ByteSize>().map_err(|_| "expected a size here, such as 512 or 64KiB")?;
            Some(size.as_u64() as f64)
        }
        FieldType::Enum => {
            check_enum_value(text, &field.get_enum_values())?;
            None
        }
    })
}

/// Converts an order comparison on the ranked enumeration `field` into the set of values that satisfy it.
fn expand_enum_order(field: &Field, operator: OrderOperator, literal: &Literal) -> Comparison {
    let values = field.get_enum_values();
    let literal_rank = values.iter().position(|value| value.as_bytes() == literal.text).unwrap_or(0);
    let matching_values = values.iter().enumerate().filter(|(rank, _)| operator(rank.cmp(&literal_rank)));
    Comparison::OneOf(matching_values.map(|(_, &value)| Literal { text: value.into(), number: None }).collect())
}

/// Fails with a message that suggests a replacement unless `text` is one of `values`.
fn check_enum_value(text: &str, values: &[&str]) -> Result<(), String> {
    if values.contains(&text) {
        return Ok(());
    }
    // A method name without its class, such as `ack`, suggests the qualified name.
    let qualified_name = values.iter().copied().find(|value| value.rsplit('.').next() == Some(text));
    let advice = match qualified_name.or(find_closest_match(text, values.iter().copied())) {
        Some(suggestion) => format!("did you mean `{suggestion}`?"),
        None if values.len() <= MAX_LISTED_VALUES => format!("use one of: {}", values.join(", ")),
        None => format!("expected something like `{}`", values[0]),
    };
    Err(format!("there is no `{text}`; {advice}"))
}

fn describe_unknown_operator(text: &str) -> String {
    let message = "expected an operator, such as `==`, `>`, `contains` or `matches`";
    match find_closest_match(text, ["contains", "matches", "in", "and", "or"]) {
        Some(suggestion) => format!("{message}; did you mean `{suggestion}`?"),
        None => message.into(),
    }
}

/// Returns the error message for a field `name` that does not exist in `scope`.
fn describe_unknown_field(name: &str, scope: Scope) -> String {
    if let Some(spec) = FIELDS.iter().find(|spec| spec.name == name) {
        return describe_scope_mismatch(name, scope, spec.scopes[0]);
    }
    if name.starts_with("header.") || get_wire_field_names(Scope::Frames).contains(&name) {
        return describe_scope_mismatch(name, scope, Scope::Frames);
    }
    let predefined_names = FIELDS.iter().filter(|spec| spec.is_in_scope(scope)).map(|spec| spec.name);
    // The last component of a Wireshark field name, such as `amqp.method.arguments.queue`, usually resembles ours.
    let last_component = name.rsplit('.').next().unwrap_or(name);
    let advice = match find_closest_match(last_component, predefined_names.chain(get_wire_field_names(scope))) {
        _ if Field::Method.get_enum_values().contains(&name) => format!("did you mean `method == {name}`?"),
        Some(suggestion) => format!("did you mean `{suggestion}`?"),
        None => "`amqpscope explain filters` lists the fields, and a quoted word is a search".into(),
    };
    format!("there is no field `{name}`; {advice}")
}

/// Returns the error message for a field `name` that was used in `filter_scope` but belongs to `field_scope`.
fn describe_scope_mismatch(name: &str, filter_scope: Scope, field_scope: Scope) -> String {
    let command = match field_scope {
        Scope::Frames => "frames",
        Scope::Messages => "messages",
        _ => "report",
    };
    let reason = match (filter_scope, field_scope) {
        (Scope::Frames, Scope::Messages) => format!("a frame is printed as it comes, before its `{name}` is known"),
        (Scope::Frames, _) => format!("a frame has no `{name}`"),
        (Scope::Messages, _) => format!("a message has no `{name}`"),
        _ => format!("a finding has no `{name}`"),
    };
    format!("{reason}; use it with `amqpscope {command}`")
}
