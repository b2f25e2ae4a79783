# For a scrape job named farflung. The admin service's status gives the particulars of each.
groups:
  - name: farflung
    rules:
      - alert: FarflungAdminDown
        expr: up{job="farflung"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The admin service cannot be scraped, so no other alert can fire. Training does not depend on it.
      - alert: FarflungStoreDown
        expr: farflung_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store does not answer, so nothing commits. Run `farflung doctor --role service`.
      - alert: FarflungRedisDown
        expr: farflung_bus_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Redis does not answer, so no round is called. An empty one at the same address will do.
      - alert: FarflungNoSynchronizer
        expr: farflung_warning{code="no_synchronizer"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No synchronizer is running. Start one with `farflung sync`.
      - alert: FarflungRoundsBlocked
        expr: farflung_critical_warnings > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Rounds cannot commit. `farflung status` says what to change.
      - alert: FarflungNoCommits
        expr: increase(farflung_rounds_total[30m]) == 0 and ignoring(state) farflung_run_state{state="running"} == 1
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: Nothing has committed for half an hour or more. `farflung status` says what the run waits for.
      - alert: FarflungLearnerNotContributing
        expr: farflung_warning{code=~"quarantined|always_late|learner_stalled|learner_problem|unreadable|guarded"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A learner's work is not merged in full ({{ $labels.code }}). `farflung status` names it.
      - alert: FarflungSynchronizerFailing
        expr: farflung_warning{code=~"synchronizer_problem|maintenance_problem"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A synchronizer cannot do all its work ({{ $labels.code }}). `farflung status` says why.
      - alert: FarflungLinkTooSlow
        expr: farflung_warning{code="link_too_slow"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Rounds take longer than the interval. `farflung plan` gives a sync_every that fits.
      - alert: FarflungLowGoodput
        expr: farflung_goodput_ratio < 0.9 and ignoring(state) farflung_run_state{state="running"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Learners spend over a tenth of their time inside run.step.
