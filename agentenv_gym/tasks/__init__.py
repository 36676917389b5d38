"""Tasks in Harbor's folder format, and their grading."""

from agentenv_gym.tasks.grade import Grade
from agentenv_gym.tasks.suites import load_tasks, split_tasks
from agentenv_gym.tasks.task import Task

__all__ = ["Grade", "Task", "load_tasks", "split_tasks"]
