"""Runs before each vignette. It changes how results are shown, and nothing that is computed."""


def _prepare_display():
    import warnings

    import pandas as pd
    from IPython import get_ipython
    from matplotlib_inline.backend_inline import set_matplotlib_formats

    # A warning's usual form starts with the path of a temporary file.
    warnings.formatwarning = lambda message, category, *_: f"{category.__name__}: {message}\n"
    warnings.filterwarnings("ignore", "IProgress not found")  # about progress bars, which are off
    pd.set_option("display.precision", 3, "display.max_colwidth", 100)
    get_ipython().run_line_magic("matplotlib", "inline")
    set_matplotlib_formats("retina")
    # Text that is computed for the prose must appear without quotes.
    plain = get_ipython().display_formatter.formatters["text/plain"]
    plain.for_type(str, lambda text, printer, _: printer.text(text))

    # IPython would let a semicolon that ends a cell also silence the expressions in the prose after it.
    def judge_semicolon(cell):
        get_ipython().displayhook.quiet = lambda: cell.raw_cell.rstrip().endswith(";")

    get_ipython().events.register("pre_run_cell", judge_semicolon)


_prepare_display()
