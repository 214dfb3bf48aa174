"""Prepare the ovarian tumour table for the vignettes: python data-raw/ovarian.py WORKBOOK DATA

Get the workbook of raw data (349 patients) of Mi et al. from https://doi.org/10.17632/th7fztbrv9.11,
where its licence is stated. Needs `pip install openpyxl`. TYPE 0 is cancer.
"""

import argparse
from pathlib import Path

import pandas as pd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workbook", type=Path)
parser.add_argument("data", type=Path)
arguments = parser.parse_args()

# Cells stay as typed, such as ">5000.00": how to treat a censored value is the analysis's decision.
sheets = pd.read_excel(arguments.workbook, sheet_name=None, dtype=object, keep_default_na=False)
tables = [sheet for sheet in sheets.values() if {"SUBJECT_ID", "TYPE", "CA125"} <= set(sheet.columns)]
if not tables:
    parser.error(f"no sheet of {arguments.workbook} has the columns SUBJECT_ID, TYPE and CA125")
target = arguments.data / "tabular" / "ovarian.csv"
target.parent.mkdir(parents=True, exist_ok=True)
tables[0].to_csv(target, index=False)
print(f"Wrote {len(tables[0])} rows to {target}; the raw data have 349")
