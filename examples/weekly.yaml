# bertline schedule examples/weekly.yaml --cron "0 3 * * 1"
# For a folder that gains a subfolder, such as 2026-12-28, every week.
data: ../data/tickets
window: 26
text: message
label: topic
group: customer
warm_start: true
slices: [channel]
floors: {accuracy: 0.85}
class_floor: 0.6
must_pass: ../data/must-pass.csv
notify: logger --tag bertline
out: ../out/tickets
