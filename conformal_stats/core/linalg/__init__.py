"""The linear algebra that learners share: a basis, leverages, and Newton's method."""
