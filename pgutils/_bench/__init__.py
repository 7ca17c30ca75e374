"""The benchmark. `measure.time_case` times one `case.Case` on a group; `session` is a whole run."""
