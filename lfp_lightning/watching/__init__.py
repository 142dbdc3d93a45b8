"""The one owner of a watched run: its probes, its schedule, its budget and its closing report. It knows no Trainer."""
