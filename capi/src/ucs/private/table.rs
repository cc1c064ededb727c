//! The boxed tables of `ucx_info -T`.

use super::super::*;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shape {
    columns: c_uint,
    prefix: *const c_char,
    equal_widths: c_int,
}

/// The start of UCX's struct, which the tool holds. It reads `shape`.
#[repr(C)]
pub struct Table {
    shape: Shape,
    /// `None` is a rule.
    rows: *mut Vec<Option<Vec<Cell>>>,
}

struct Cell {
    text: String,
    span: usize,
    /// Left, right or centre.
    align: c_uint,
}

const BETWEEN: &str = " | ";

/// Makes an empty table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_table_init(table: *mut Table, shape: *const Shape) {
    // SAFETY: as the caller vouches.
    unsafe { table.write(Table { shape: *shape, rows: Box::into_raw(Box::default()) }) };
}

/// Frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_table_cleanup(table: *mut Table) {
    // SAFETY: as the caller vouches.
    drop(unsafe { Box::from_raw((*table).rows) });
}

/// Adds a rule.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_table_add_separator(table: *mut Table) {
    // SAFETY: as the caller vouches.
    unsafe { (*(*table).rows).push(None) };
}

/// Adds a row, and gives its number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_table_add_row(table: *mut Table, row: *mut c_uint) {
    // SAFETY: as the caller vouches.
    unsafe {
        *row = (*(*table).rows).len() as c_uint;
        (*(*table).rows).push(Some(Vec::new()));
    }
}

/// The second half of `ucs_table_row_add_cell_fmt`.
pub unsafe extern "C" fn add_cell(
    table: *mut Table,
    row: c_uint,
    span: c_uint,
    align: c_uint,
    content: *const c_char,
) {
    // SAFETY: as the caller vouches.
    let (rows, text) = unsafe { (&mut *(*table).rows, text(content)) };
    if let Some(Some(cells)) = rows.get_mut(row as usize) {
        cells.push(Cell { text, span: span.max(1) as usize, align });
    }
}

/// Adds a blank cell to a row.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_table_row_add_cell_empty(
    table: *mut Table,
    row: c_uint,
    span: c_uint,
) {
    // SAFETY: as the caller vouches.
    unsafe { add_cell(table, row, span, 0, null()) }
}

/// Each cell, with the columns that it covers.
fn placed(cells: &[Cell]) -> impl Iterator<Item = (&Cell, std::ops::Range<usize>)> {
    cells.iter().scan(0, |next, cell| {
        *next += cell.span;
        Some((cell, *next - cell.span..*next))
    })
}

fn width(columns: &[usize]) -> usize {
    columns.iter().sum::<usize>() + (columns.len() - 1) * BETWEEN.len()
}

/// Writes the table to stdout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_table_print(table: *mut Table) {
    guard("ucs_table_print", || {
        // SAFETY: as the caller vouches.
        let (shape, rows, prefix) =
            unsafe { ((*table).shape, &*(*table).rows, text((*table).shape.prefix)) };
        let mut widths = vec![0; shape.columns as usize];
        for (cell, columns) in rows.iter().flatten().flat_map(|cells| placed(cells)) {
            let covered = widths.get_mut(columns).ok_or_else(|| invalid("a row is too long"))?;
            covered[cell.span - 1] += cell.text.len().saturating_sub(width(covered));
        }
        if shape.equal_widths != 0 {
            widths = vec![widths.iter().copied().max().unwrap_or(0); widths.len()];
        }
        let rule = Vec::from_iter(widths.iter().map(|&width| "-".repeat(width))).join("-+-");
        let pad = |(Cell { text, align, .. }, columns): (&Cell, std::ops::Range<usize>)| match (
            align,
            width(&widths[columns]),
        ) {
            (0, width) => format!("{text:<width$}"),
            (1, width) => format!("{text:>width$}"),
            (_, width) => format!("{text:^width$}"),
        };
        let closing = rows.last().is_none_or(Option::is_some).then_some(&None);
        let mut out = String::new();
        for row in [&None].into_iter().chain(rows).chain(closing) {
            out += &match row {
                Some(cells) => format!(
                    "{prefix}| {} |\n",
                    Vec::from_iter(placed(cells).map(pad)).join(BETWEEN)
                ),
                None => format!("{prefix}+-{rule}-+\n"),
            };
        }
        // SAFETY: the precision bounds what is read.
        unsafe { libc::printf(c"%.*s".as_ptr(), out.len() as c_int, out.as_ptr()) };
        Ok(())
    })
}
