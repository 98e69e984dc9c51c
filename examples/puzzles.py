import reasoning_gym

from trueroll.collect import Environment


class Puzzle(Environment):
    def reset(self):
        self.puzzles = reasoning_gym.create_dataset(self.task["dataset"], size=1, seed=self.task["seed"])
        return self.puzzles[0]["question"] + "\nEnd with 'Answer:' and the answer alone."

    def reward(self, messages):
        answer = (messages[-1]["content"] or "").rpartition("Answer:")[2].strip()
        return self.puzzles.score_answer(answer, self.puzzles[0])
