#include "core/agreement.h"

#include <map>

namespace pgcore {

namespace {

struct Statement {
  std::uint64_t digest, number, history;
  std::uint8_t refused;
  char text[487];
};

struct Camp {
  std::string text;
  bool refused;
  std::vector<int> ranks;
};

// Those that refused, if any did.
std::vector<int> at_fault(const std::vector<Camp>& camps) {
  std::vector<std::vector<int>> all;
  std::vector<int> refusers;
  for (const Camp& camp : camps) {
    all.push_back(camp.ranks);
    if (camp.refused) refusers.insert(refusers.end(), camp.ranks.begin(), camp.ranks.end());
  }
  std::sort(refusers.begin(), refusers.end());
  return refusers.empty() ? minority(all) : refusers;
}

std::string table(const std::vector<Camp>& camps) {
  std::size_t width = 0;
  for (const Camp& camp : camps) width = std::max(width, name_ranks(camp.ranks).size());
  std::string text;
  for (const Camp& camp : camps) {
    const std::string who = name_ranks(camp.ranks);
    text += cat("\n  ", who, ": ", std::string(width - who.size(), ' '), camp.text);
  }
  return text;
}

}  // namespace

std::string refusal_text(Collective what, const std::string& reason) {
  return cat(name(what), " refused its arguments: ", reason);
}

Error explain_disagreement(Route& route, Turn& turn, const std::string& refusal,
                           std::uint64_t history) {
  Health& health = turn.waiter.health;
  const int size = health.topology().size;
  Statement mine{turn.digest, turn.number, history, !refusal.empty(), {}};
  (refusal.empty() ? describe(turn.call) : refusal).copy(mine.text, sizeof mine.text);

  std::vector<Statement> all(size);
  std::vector<std::size_t> offsets(size + 1);
  for (int rank = 0; rank <= size; ++rank) offsets[rank] = rank * sizeof mine;
  turn.digest = 0;
  route.allgatherv(turn, reinterpret_cast<const std::byte*>(&mine),
                   reinterpret_cast<std::byte*>(all.data()), {offsets.data()});

  const auto any_differs = [&](std::uint64_t Statement::* field) {
    return std::any_of(all.begin(), all.end(),
                       [&](const Statement& s) { return s.*field != mine.*field; });
  };
  const bool out_of_step = any_differs(&Statement::number);
  std::vector<Camp> camps;
  std::map<std::pair<std::uint64_t, std::string>, std::size_t> camp_of;
  for (int rank = 0; rank < size; ++rank) {
    const Statement& statement = all[rank];
    std::string text(statement.text, strnlen(statement.text, sizeof statement.text));
    if (out_of_step) text = cat("call ", statement.number, ", ", text);
    const auto [entry, is_new] =
        camp_of.insert({{statement.digest, statement.refused ? text : ""}, camps.size()});
    if (is_new) camps.push_back({text, statement.refused != 0, {}});
    camps[entry->second].ranks.push_back(rank);
  }

  const std::string text = cat("ranks disagree on call ", turn.number, " of group \"",
                               health.name(), "\"", table(camps));
  if (out_of_step || any_differs(&Statement::history)) {
    health.raise(Error(ErrorKind::Mismatch,
                       cat(text, "\nThey also made different GPU calls before this one."),
                       at_fault(camps)));
  }
  return Error(ErrorKind::Mismatch, text + kStillUsable, at_fault(camps));
}

}  // namespace pgcore
