# Copy to .github/workflows/. It expects planner among your requirements, and this folder as plans/.
name: plans
on: [pull_request]
jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt
      - run: bash plans/check.sh
