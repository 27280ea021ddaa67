"""The training experiments of Fang et al. (2024) and Kim et al. (2023). See docs/papers.md."""
